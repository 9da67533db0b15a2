import json
from importlib import metadata

import pytest

from trainrelay.errors import RecipeError
from trainrelay.runs.processor_package import check_processor

NO_RAW = "data.val.target=tests.export.data:Rows", "data.val.args.shape=[3]"
WRITER = "{target: 'trained:write_fitted', args: {dataset: $dataset}}"


def test_files_lie_beside_the_source_whether_they_are_named_or_written(prove, tmp_path):
    (tmp_path / ".notes").write_text("kept")
    shipped = prove("FromFile", f"processor.files=[.notes, {WRITER}]")
    own = {name for name in shipped.metadata["files"] if name.startswith("processor/")}
    names = "served.py", "processor.json", ".notes", "fitted.json"
    assert own == {f"processor/{name}" for name in names}
    assert json.loads((shipped.folder / "processor/fitted.json").read_text()) == {"mean": 40}


def test_requirements_are_those_declared_and_those_imported_at_the_versions_that_ran(prove):
    shipped = prove("Table", "processor.requirements=[rich, 'httpx>=0.2']")
    rich, pillow = (f"{name}=={metadata.version(name)}" for name in ("rich", "pillow"))
    assert shipped.metadata["processor"]["requirements"] == [rich, "httpx>=0.2", pillow]


@pytest.mark.parametrize("name", ["Table", "FromFile"])
def test_a_data_set_can_share_the_processor(prove, tmp_path, name):
    (tmp_path / "fitted.json").write_text('{"mean": 3}')
    own = "processor.files=fitted.json" if name == "FromFile" else "processor.args.mean=3"
    shipped = prove(name, "data.val.args.processor=$processor", own, classes=["ant", "bee", "wasp"])
    assert shipped.passed, shipped.text


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        (NO_RAW, "data.val has no method raw(index)"),
        (["processor.args.mean=$collate.mean"], "the collate function has no mean"),
    ],
)
def test_an_optional_processor_is_left_out_where_the_data_does_not_suit_it(prove, overrides, why):
    shipped = prove("Table", "processor.optional=true", *overrides)
    assert "processor" not in shipped.metadata and list(shipped.metadata["files"]) == ["model.onnx"]
    assert f"ships without a processor, and takes tensors, since {why}" in shipped.text


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        (NO_RAW, r"processor cannot be checked: data.val has no method raw\(index\)"),
        (["processor.args.mean=$dataset.man"], "the data set has no man. Give the value here"),
        (["processor.args.mean=$dataset"], "args.mean should be JSON: it holds a Customers"),
        (["processor.files=gone.txt"], "processor.files.0: there is no file gone.txt"),
        (["processor.requirements='-e .'"], "should name one package"),
        (["data.val.args.processor=$processor"], r"cannot be \$dataset.classes, since data.val"),
        (["export.files=processor"], "the name processor/a is taken"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(prove, tmp_path, overrides, says):
    (tmp_path / "processor").mkdir()
    (tmp_path / "processor/a").touch()
    with pytest.raises(RecipeError, match=says):
        prove("Table", *overrides)


def test_a_secret_never_ships(prove, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "letmein")
    builder = prove("Needy", "processor.args.variable=null").builder
    builder.stage.written["processor"]["args"]["module"] = "${DB_PASSWORD}"
    with pytest.raises(
        RecipeError, match=r"args.module comes from the secret in \$\{DB_PASSWORD\}"
    ):
        check_processor(builder)

    monkeypatch.setattr("tests.export.processor.trained.Customers.fitted", {"mean": "letmein"})
    with pytest.raises(RecipeError, match=r"args.mean comes from the secret in \$\{DB_PASSWORD\}"):
        prove("Table", mean="$dataset.fitted.mean")

    monkeypatch.setenv("API_TOKEN", token := "f00d-4ever-and-ever-1234")
    monkeypatch.setattr("tests.export.processor.trained.Customers.fitted", {"mean": [token]})
    with pytest.raises(RecipeError, match="holds the credential in the variable API_TOKEN"):
        prove("Table", mean="$dataset.fitted.mean")


def test_the_refusal_of_an_inherited_processor_says_how_to_do_without_it(prove):
    assert "set processor: null" in prove("Table", "processor.optional=true", mean=3).text
