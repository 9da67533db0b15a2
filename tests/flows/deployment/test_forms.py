import json

import jsonschema
import pytest

from trainrelay.errors import RecipeError, UsageError
from trainrelay.flows.deployment import forms
from trainrelay.recipe.load import load
from trainrelay.recipe.sections.triggers import OPEN_KEYS

STAGES = "stages=[{name: head, train: {epochs: 1}}, {name: all, train: {epochs: 2}}]"
OPEN_LAST = "stages=[{name: head, train: {epochs: 1}}, {name: all}]"
CYCLIC = "train.scheduler={target: 'torch.optim.lr_scheduler:OneCycleLR', args: {max_lr: 1.0}}"
PROMOTING = ["promote={}", "trigger.allow=[promote, promote.min_gain]"]


def submit(recipe, /, *own, **parameters):
    """The recipe as a run with this form would have it. `own` are the recipe's own changes."""
    overrides = forms.run_form(load(recipe, own)).read(parameters)[1]
    return load(recipe, [*own, *overrides])


def test_every_field_is_typed_and_described():
    schema = forms.run_form(load("digits")).schema()
    assert {name: field["type"] for name, field in schema["properties"].items()} == {
        "epochs": "integer",
        "steps": "integer",
        "learning_rate": "number",
        "seed": "integer",
        "formats": "array",
        "promote": "boolean",
        "overrides": "array",
    }
    assert all(field["title"] and field["description"] for field in schema["properties"].values())
    jsonschema.validate({}, schema)
    for bad in ({"epochs": 0}, {"formats": ["pickle"]}, {"recipe": "other.yaml"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(bad, schema)


def test_empty_form_changes_nothing(project):
    empty = {"epochs": None, "formats": [], "overrides": [""]}
    assert submit(project.recipe, **empty).written == load(project.recipe).written


def test_fields_reach_the_recipe(project):
    given = {"steps": 9, "learning_rate": 1e-7, "seed": 0, "formats": ["pt2"], "promote": False}
    recipe = submit(project.recipe, "promote={}", "seed=4", **given).recipe
    assert (recipe.train.steps, recipe.train.epochs, recipe.seed) == (9, None, 0)
    assert recipe.train.optimizer.args == {"lr": 1e-7}
    assert (recipe.export.formats, recipe.promote) == (["pt2"], None)


def test_learning_rate_is_the_peak_where_the_scheduler_ignores_the_optimizers():
    assert submit("digits", learning_rate=0.5).recipe.train.scheduler.args["max_lr"] == 0.5


def test_length_reaches_the_last_stage_whose_own_would_hide_it(project):
    loaded = submit(project.recipe, STAGES, steps=7, overrides=["stages.0.train.epochs=5"])
    lengths = [(s.recipe.train.epochs, s.recipe.train.steps) for s in loaded.stages]
    assert lengths == [(5, None), (None, 7)]


def test_override_that_every_stage_hides_is_refused(project):
    with pytest.raises(RecipeError, match=r"stages\.1\.train\.epochs"):
        submit(project.recipe, STAGES, overrides=["train.epochs=5"])


@pytest.mark.parametrize(
    ("own", "fields", "override"),
    [
        ([], {"epochs": 3}, "train.epochs=5"),
        ([], {"epochs": 3}, "train.steps=5"),
        ([], {"steps": 3}, " train.epochs = 5"),
        ([], {"steps": 3}, "train.steps=null"),
        ([], {"seed": 1}, "seed=2"),
        ([], {"formats": ["pt2"]}, "export.formats=onnx"),
        ([], {"learning_rate": 0.1}, "train.optimizer.args.lr=0.2"),
        ([CYCLIC], {"learning_rate": 0.1}, "train.scheduler.args.max_lr=0.2"),
        ([CYCLIC], {"learning_rate": 0.1}, "train.optimizer.args.lr=0.2"),
        ([STAGES], {"epochs": 3}, "stages.1.train.steps=5"),
        ([OPEN_LAST], {"epochs": 3}, "train.epochs=5"),
        (["stages=[{name: only}]"], {"seed": 1}, "stages.0.seed=2"),
        (PROMOTING, {"promote": False}, "promote.min_gain=0.1"),
        (PROMOTING, {"promote": True}, "promote=null"),
    ],
)
def test_field_that_contradicts_an_override_is_refused_naming_both(project, own, fields, override):
    with pytest.raises(RecipeError, match="contradicts") as caught:
        submit(project.recipe, *own, **fields, overrides=[override])
    assert f"the field {next(iter(fields))}" in str(caught.value)
    assert f"override {override.partition('=')[0].strip()}" in str(caught.value)


def test_overrides_that_contradict_each_other_are_refused(project):
    with pytest.raises(RecipeError, match=r"override train\.epochs contradicts override train\.st"):
        submit(project.recipe, overrides=["train.epochs=2", "train.steps=5"])


def test_field_that_every_stage_hides_is_refused(project):
    with pytest.raises(RecipeError, match=r"the field seed: every stage.*stages\.1\.seed"):
        submit(project.recipe, "stages=[{seed: 1}, {seed: 2}]", seed=3)


def test_field_and_override_that_agree_or_reach_different_stages_are_taken(project):
    agreeing = ["train.epochs=3", "train.steps=null", "export.formats=pt2"]
    recipe = submit(project.recipe, epochs=3, formats=["pt2"], overrides=agreeing).recipe
    assert (recipe.train.epochs, recipe.export.formats) == (3, ["pt2"])
    apart = ["train.epochs=5", "stages.0.seed=2"]
    loaded = submit(project.recipe, "stages=[{}, {}]", epochs=3, seed=1, overrides=apart)
    assert [(s.recipe.train.epochs, s.recipe.seed) for s in loaded.stages] == [(5, 2), (3, 1)]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"epochs": 0}, "epochs: should be greater than or equal to 1, not 0"),
        ({"epochs": "3"}, "epochs: should be a valid integer"),
        ({"seed": True}, "seed: should be a valid integer"),
        ({"learning_rate": float("nan")}, "learning_rate: should be a finite number"),
        ({"learning_rate": {"target": "os:getcwd"}}, "learning_rate: should be a valid number"),
        ({"formats": ["onxx"]}, "formats: should be 'onnx', 'torchscript' or 'pt2', not 'onxx'"),
        ({"epoch": 3}, "no such field; did you mean epochs"),
        ({"recipe": "other.yaml"}, "no such field"),
        ({"promote": True}, "no such field"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"overrides": "seed=1"}, "overrides: should be a valid list"),
        ({"overrides": ["seed"]}, "key.path=value"),
        ({"overrides": ["train.epoch=3"]}, "did you mean train.epochs"),
        ({"overrides": ["train.precision=fp8"]}, "train.precision should be 'fp32'"),
        ({"overrides": ["train.optimizer.args.lr=-1"]}, "should be a number, 0 or more"),
        ({"overrides": ["train.optimizer.args.lr=fast"]}, "should be a number, 0 or more"),
    ],
)
def test_bad_value_is_refused_with_its_cause(project, parameters, message):
    with pytest.raises(UsageError, match=message):
        submit(project.recipe, **parameters)


@pytest.mark.parametrize(
    "key",
    [
        "model.target",
        "model.args.trust_remote_code",
        "trust_remote_code",
        " model.args.width ",
        "data.train.args.root",
        "warm_start.from",
        "export.output",
        "export.files",
        "export.tolerance",
        "train",
        "train.hooks",
        "train.optimizer.args",
        "train.optimizer.args.lr.target",
        "stages.0.model.target",
        "stages.0.stages.0.seed",
        "promote",
        "promote.approval",
        "trigger.allow",
        "extends",
        "name",
    ],
)
def test_key_outside_the_list_is_refused(project, key):
    with pytest.raises(RecipeError, match=r"may not change this key.*trigger\.allow"):
        submit(project.recipe, overrides=[f"{key}=true"])


@pytest.mark.parametrize(
    "value",
    ["{target: 'os:getcwd'}", "[[{ref: 'os:getcwd'}]]", "${HOME}", '"a\\x24{HOME}"', "[$model]"],
)
def test_no_key_takes_code_or_a_variable(project, value):
    for key in (*OPEN_KEYS, "model.args.width"):
        with pytest.raises(RecipeError, match=r"a trigger may not (give|read)|should be a number"):
            submit(project.recipe, "trigger.allow=[model.args.width]", overrides=[f"{key}={value}"])


def test_no_open_key_takes_a_files_name(project):
    for key in OPEN_KEYS:
        with pytest.raises(RecipeError, match="should be"):
            submit(project.recipe, overrides=[f"{key}=weights.pt"])


def test_recipe_allows_a_key_by_its_whole_name(project):
    allow = "trigger.allow=[model.args.trust_remote_code, data.train.args]"
    loaded = submit(project.recipe, allow, overrides=["model.args.trust_remote_code=true"])
    assert loaded.recipe.model.args == {"trust_remote_code": True}
    assert "model.args.trust_remote_code" in json.dumps(forms.run_form(loaded).schema())
    with pytest.raises(RecipeError, match="may not change"):
        submit(project.recipe, allow, overrides=["data.train.args.root=elsewhere"])


def test_export_and_promote_forms_are_guarded_too(project):
    loaded = load(project.recipe)
    given = {"run": "one", "formats": ["pt2"], "overrides": ["export.opset=17"]}
    assert forms.export_form(loaded).read(given)[1] == ['export.formats=["pt2"]', "export.opset=17"]
    with pytest.raises(RecipeError, match="may not change"):
        forms.export_form(loaded).read({"overrides": ["export.output=elsewhere"]})
    with pytest.raises(UsageError, match="force: the form has no such field"):
        forms.promote_form(loaded).read({"version": 1, "force": True})


def test_the_deployed_flows_take_every_field():
    loaded = load("digits")
    made = forms.run_form(loaded), forms.export_form(loaded), forms.promote_form(loaded)
    assert {name for form in made for name in form.fields} == set(forms.FIELDS)


@pytest.mark.parametrize(
    ("override", "stored"),
    [
        ("password=hunter2", False),
        (" data.train.args.DB_Password = hunter2", False),
        ("model.args.apiKey=hunter2", False),
        ("model.args.jwt=hunter2", False),
        ("data.train.args.url=https://bucket/rows?compat=2", True),
        ("model.args.hf_token_read=hunter2", False),
        ("data.train.args.url=postgresql://me:hunter2@db/shop", False),
        ("data.train.args.url=https://bucket/rows?sig=hunter2", False),
        ("data.train.args.url=host=db password=hunter2", False),
        ("data.train.args.url=https://bucket:9000/rows?page=2", True),
        ("model.args.pad_token=none", True),
        ("stages.1.model.args.pad_token=none", True),
        *((f"{key}=1", True) for key in OPEN_KEYS),
    ],
)
def test_schema_keeps_prefect_from_storing_a_credential(project, override, stored):
    allow = "trigger.allow=[data.train.args.url, model.args.pad_token, model.args.apiKey]"
    schema = forms.run_form(load(project.recipe, [allow])).schema()
    assert jsonschema.Draft202012Validator(schema).is_valid({"overrides": [override]}) == stored
