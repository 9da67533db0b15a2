import pytest

from tests.harness.project import RECIPE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epoch", "r.yaml:8: unknown key train.epoch; did you mean train.epochs?"),
        ("model:", "modle:", "r.yaml:2: unknown key modle; did you mean model?"),
        ("{target: tiny:Net}", "{traget: tiny:Net}", "did you mean model.target?"),
        ("name: tiny\n", "", "r.yaml:1: missing key name"),
        ("epochs: 3", "epochs: many", "r.yaml:8: train.epochs should be a valid integer"),
        ("epochs: 3", "epochs: true", "r.yaml:8: train.epochs should be a number, not True"),
        ("epochs: 3", "epochs: 0", "greater than or equal to 1, not 0"),
        ("epochs: 3", "epochs: 3\n  steps: 4", "r.yaml:7: train takes epochs or steps, not both"),
        ("tiny:Net", "tiny.Net", "r.yaml:2: model.target should be written as module:name"),
        ("{target: tiny:Net}", "tiny:Net", "r.yaml:2: model should be a map with keys such as"),
        ("name: tiny", "name: a/b", "r.yaml:1: name should be up to 128 characters"),
        ("epochs: 3", "accumulate: 9", "r.yaml:8: train.accumulate is more than the 8 samples"),
        ("epochs: 3", "processes: 9", "r.yaml:8: train.processes is more than the 8 samples"),
        ("epochs: 3", "processes: 3\n  accumulate: 3", "processes times train.accumulate is more"),
        ("epochs: 3", "processes: 2\n  device: cuda:1", "train.device names one GPU for several"),
        ("epochs: 3", "processes: 2\n  function: {target: a:b}", "should be 1 with train.function"),
        ("epochs: 3", "engine: mpi", "r.yaml:8: train.engine should be 'torchrun', 'ray' or"),
        ("epochs: 3", "strategy: zero", "train.strategy should be 'ddp' or 'fsdp'"),
    ],
)
def test_a_wrong_key_is_refused_with_its_line(refusal, old, new, message):
    assert message in refusal(content=RECIPE.replace(old, new))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("export: {formats: [onx]}", "export.formats.0 should be 'onnx', 'torchscript' or 'pt2'"),
        ("export: {checkpoints: [first]}", "should be best, latest, every or a step, not 'first'"),
        ("export: {formats: [pt2]}\npromote: {}", "r.yaml:13: promote needs onnx"),
        ("export: {optimize: {}, fp16: true}", "export.optimize cannot go with export.fp16"),
        ("export: {optimize: size, formats: [pt2]}", "export.optimize applies to onnx"),
        ("export: {optimize: speed}", "export.optimize should be 'latency' or 'size'"),
        ("export: {optimize: {max_drop: -1}}", "export.optimize.max_drop should be"),
        ("export: {output: {folder: a, name: '{x}'}}", "may use only {name}, {run}"),
        ("export: {checkpoints: every, output: {folder: a, name: b}}", "needs {step}"),
        ("promote: {alias: latest}", "promote.alias should be letters"),
        ("promote: {require: {accuracy: 0.9}}", "should be a map with keys such as min"),
        ("warm_start: {form: a.pth}", "did you mean warm_start.from?"),
        ("stages: []", "r.yaml:12: stages should be a list of maps"),
        ("stages:\n- {name: a}\n- {name: a}", "r.yaml:14: two stages are named a"),
        ("stages:\n- {export: {}}", "r.yaml:13: a stage cannot set export"),
        ("stages:\n- {}\n- {train: {epoch: 1}}", "r.yaml:14: unknown key train.epoch"),
    ],
)
def test_a_wrong_section_is_refused_with_its_line(refusal, more, message):
    assert message in refusal(more)


def test_optimize_needs_validation_data(refusal):
    assert "export.optimize needs data.val" in refusal("export: {optimize: true}", "data.val=null")


def test_a_recipe_needs_train_or_warm_start(refusal, loaded):
    assert "needs train, warm_start or both" in refusal("", "train=null")
    assert not loaded("warm_start: {from: a.pth}", "train=null", "train.device=cpu").recipe.trains
    assert loaded("warm_start: {from: a.pth}", "train=null", "train={}").recipe.trains


def test_one_value_stands_for_a_list_of_one(loaded):
    recipe = loaded("export: {formats: pt2, checkpoints: 5}", "train.freeze=body").recipe
    assert (recipe.export.formats, recipe.export.checkpoints) == (["pt2"], [5])
    assert recipe.train.freeze == ["body"]


def test_defaults(loaded):
    recipe = loaded("", "checkpoint=null", "train=null", "train={}").recipe
    assert recipe.train.last_epoch == 10
    assert recipe.train.optimizer.target == "torch.optim:AdamW"
    assert recipe.checkpoint.every.model_dump(exclude_none=True) == {"overhead": 0.02}
    assert (recipe.export.checkpoints, recipe.export.formats) == (["best"], ["onnx"])
    assert recipe.promote is None
