import pytest

from tests.harness.project import RECIPE
from trainrelay.recipe.load import load

CHANGES = [
    ("{data: {val: {args: {seed: 2}}}}", "data.val.args", {"count": 30, "seed": 2}),
    ("{data: {val: {args: {seed: null}}}}", "data.val.args", {"count": 30}),
    ("{data: {val: {args: {new: null}}}}", "data.val.args", {"count": 30, "seed": 1, "new": None}),
    ("{data: {val: {target: tiny:Points}}}", "data.val.args", {"count": 30, "seed": 1}),
    ("{data: {val: {target: other:Points}}}", "data.val.args", {}),
    ("{data: {val: {ref: other:points}}}", "data.val.target", None),
    (
        "{data: {val: {args: {target: y}}}}",
        "data.val.args",
        {"count": 30, "seed": 1, "target": "y"},
    ),
    ("{data: {val: null}}", "data.val", None),
    ("{train: {freeze: [head]}}", "train.freeze", ["head"]),
    ("{train: {steps: 4}}", "train.epochs", None),
]
BASE = RECIPE.replace("epochs: 3", "epochs: 3\n  freeze: [body, other]")


def setting(recipe, path):
    for key in path.split("."):
        recipe = getattr(recipe, key)
    return recipe


@pytest.mark.parametrize(("change", "path", "expected"), CHANGES)
def test_extends_stages_and_overrides_merge_alike(loaded, tmp_path, change, path, expected):
    (tmp_path / "base.yaml").write_text(BASE)
    key, value = change[1:-1].split(": ", 1)
    ways = [
        loaded(content=f"extends: base.yaml\n{key}: {value}"),
        loaded(content=f"{BASE}stages: [{change}]"),
        loaded("", f"{key}={value}", content=BASE),
    ]
    assert [setting(source.recipe, path) for source in ways] == [expected] * 3


def test_each_stage_starts_from_the_shared_keys(loaded):
    source = loaded("stages: [{name: a, train: {epochs: 1}}, {name: b}]", "stages.1.seed=4")
    found = [(s.name, s.recipe.train.epochs, s.recipe.seed) for s in source.stages]
    assert found == [("a", 1, 0), ("b", 3, 4)]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("7", 7),
        ("true", True),
        ("[1, b]", [1, "b"]),
        ("'7'", "7"),
        ("a=b: c # d", "a=b: c # d"),
        ("*.png", "*.png"),
    ],
)
def test_an_override_s_value_is_typed_and_text_stays_text(loaded, text, value):
    assert loaded("", f"model.args.x={text}").recipe.model.args == {"x": value}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train.epochs", "write it as key.path=value"),
        ("train..epochs=1", "write it as key.path=value"),
        ("train.epochs=", "no value"),
        ("train.epoch=1", "override train.epoch: unknown key train.epoch; did you mean"),
        ("train.epoch=null", "override train.epoch: unknown key train.epoch; did you mean"),
        ("trian.epochs=1", "override trian.epochs: unknown key trian; did you mean train?"),
        ("train.epochs=x", "override train.epochs: train.epochs should be a valid integer"),
        ("train.freeze.5=x", "train.freeze is a list of 2"),
        ("train.freeze=[a", "override train.freeze: malformed YAML"),
    ],
)
def test_a_bad_override_is_refused(refusal, text, message):
    assert message in refusal("", text, content=BASE)


def test_an_error_in_an_extended_file_names_that_file(refusal, tmp_path):
    (tmp_path / "base.yaml").write_text(RECIPE.replace("epochs", "epoch"))
    assert refusal(content="extends: base.yaml").startswith("base.yaml:8: unknown key")


def test_extends_cannot_go_in_a_circle_or_name_nothing(refusal, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: r.yaml")
    assert "base.yaml:1: extends goes in a circle" in refusal(content="extends: base.yaml")
    assert "r.yaml:1: extends gone.yaml: no such recipe" in refusal(content="extends: gone.yaml")


def test_code_beside_an_extended_file_is_importable_too(loaded, tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common/base.yaml").write_text(RECIPE)
    assert loaded(content="extends: common/base.yaml").folders == [tmp_path, tmp_path / "common"]


def test_a_ready_recipe_works_in_the_user_s_folder(loaded, tmp_path):
    assert load("digits").folders == [tmp_path]
    assert loaded(content="extends: digits\nname: mine").recipe.data.batch_size == 64
