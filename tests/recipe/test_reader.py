import pytest

from tests.harness.project import RECIPE
from trainrelay.errors import RecipeError
from trainrelay.recipe.load import load, load_stored


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + RECIPE.encode(),
        RECIPE.replace("\n", "\r\n").encode(),
        RECIPE.replace("\n", "\r").encode(),
        RECIPE.encode("utf-16"),
        RECIPE.replace("\n", "  \n").encode(),
        RECIPE.rstrip().encode(),
        f"---\n# café\n{RECIPE}...\n".encode(),
        f"{RECIPE}---\n".encode(),
        RECIPE.replace("0.02", "2e-2").encode(),
        RECIPE.replace("0.02", "2.E-2").encode(),
        RECIPE.replace("epochs: 3", 'epochs: "3"').encode(),
        RECIPE.replace("epochs: 3", "epochs: 3e0").encode(),
    ],
    ids=range(12),
)
def test_a_recipe_as_people_save_it_means_the_same(loaded, saved):
    assert loaded(content=saved).recipe == loaded().recipe


def test_a_path_may_have_accents_and_spaces(tmp_path):
    file = tmp_path / "mes modèles" / "recette {été}.yaml"
    file.parent.mkdir()
    file.write_text(RECIPE)
    assert load(file).folders == [file.parent]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "r.yaml:1: the recipe is empty"),
        ("# nothing\n", "r.yaml:1: the recipe is empty"),
        ("- a\n", "r.yaml:1: a recipe is a map"),
        ("name: a\ndata: [1\ntrain: 2\n", "r.yaml:3: malformed YAML"),
        ("name: a\ndata:\n\ttrain: 2\n", "indent with spaces"),
        ("name: a\ndata: {root: ${DATA}}\n", 'quote variables: "${NAME}"'),
        ("name: a\nseed: 1\nname: b\n", "r.yaml:3: repeated key name; it is also at r.yaml:1"),
        ("name: a\n---\nname: b\n", "r.yaml:2: a recipe is one YAML document"),
        ("name: !!python/object/apply:os.getcwd []\n", "r.yaml:1: YAML tags"),
        ("name: &a [*a]\n", "r.yaml:1: *a names no anchor"),
        ("[a]: 1\n", "r.yaml:1: a key must be"),
        ("name: a\n# café\n".encode("latin-1"), "r.yaml:2: not UTF-8 text"),
        ("model: {args: {bias: no}}", 'model.args.bias is ambiguous: write false, or "no"'),
        ("model: {args: {weights: None}}", "is ambiguous: write null"),
    ],
)
def test_a_malformed_recipe_is_refused_with_its_line_and_cause(refusal, content, message):
    assert message in refusal(content=content)


def laughs():
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["l0: &l0 [a]", *levels])


def deep_aliases():
    return "\n".join(["l0: &l0 [a]", *(f"l{n}: &l{n} [*l{n - 1}]" for n in range(1, 50))])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RECIPE + "#" * (1 << 20), "limit of 1 MiB"),
        ("a: " + "[" * 100_000, "limit of 32 levels"),
        (deep_aliases(), "limit of 32 levels"),
        (laughs(), "limit of 20,000 values"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 20}]", "with aliases expanded"),
    ],
    ids=["size", "nesting", "nesting by aliases", "aliases", "long aliases"],
)
def test_a_recipe_past_a_limit_is_refused(refusal, content, message):
    assert message in refusal(content=content)


def test_a_missing_recipe_names_the_nearest(loaded, tmp_path):
    loaded()
    for name, message in [("r.yml", "did you mean r.yaml"), ("digit", "did you mean digits")]:
        with pytest.raises(RecipeError, match=f"{name}: no such recipe; {message}"):
            load(name)
    with pytest.raises(RecipeError, match="Is a directory"):
        load(tmp_path)


def test_anchors_and_merge_keys_are_expanded(loaded):
    content = RECIPE.replace("{noise: 0.1}", "&a {noise: 0.1, seed: 5}")
    source = loaded(content=content.replace("{count: 30, seed: 1}", "{<<: *a, seed: 1}"))
    assert source.recipe.data.val.args == {"noise": 0.1, "seed": 1}


def test_a_stored_recipe_keeps_types_and_order(loaded):
    args = "{z: '1e-3', a: 1e-3, on: 'no', day: 2026-01-02, map: {1: .inf}, none: null, t: 'é: #'}"
    source = loaded("", f"model.args={args}")
    again = load_stored(source.yaml(), [], source.folders, "stored")
    assert list(again.recipe.model.args.items()) == [
        ("z", "1e-3"),
        ("a", 0.001),
        ("on", "no"),
        ("day", "2026-01-02"),
        ("map", {1: float("inf")}),
        ("none", None),
        ("t", "é: #"),
    ]
