"""An export is held to what the training process recorded of its checkpoint."""

import json

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.harness.tiny import Points
from tests.training.support import install_user_code, key, shipping
from trainrelay import torch_compat
from trainrelay.evaluation.evidence import run_in_eval_mode, summarize_outputs
from trainrelay.export import launch, report_text
from trainrelay.runs import lifecycle
from trainrelay.runs.report import describe

HIDDEN = key("model", shipping("Scaled", kept="attribute"))


@pytest.fixture
def project(project):
    return install_user_code(project)


class Exported:
    def __init__(self, context):
        [self.checkpoint] = launch.chosen_checkpoints(context)
        made, self.report = launch.export(context, self.checkpoint, "torchscript")
        self.passed, self.text = made.passed, report_text.summary(self.report)
        self.shown = describe(context.run)["metrics"]
        if made.passed:
            file, val = context.run.files.local(f"{made.folder}/{made.file}"), Points(30, 1)
            self.loss = cross_entropy(torch_compat.jit_load(file)(val.points), val.labels).item()
            self.metadata = json.loads(file.with_name("metadata.json").read_text())

    def assert_as_trained(self):
        assert self.passed, self.text
        assert self.report["matches_training"] and self.report["rebuilt_metrics"] is None
        assert self.loss == pytest.approx(self.checkpoint.metrics["loss"], rel=0.01)

    def assert_own_metrics(self):
        assert self.passed, self.text
        assert self.loss != pytest.approx(self.checkpoint.metrics["loss"], rel=0.05)
        for metrics in (self.shown, self.metadata["metrics"], self.report["rebuilt_metrics"]):
            assert metrics["loss"] == pytest.approx(self.loss, rel=1e-4)


def function(returns):
    return key("train", None), key("train", {"function": shipping("fit", returns=returns)})


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["train.ema=0.5"],
        ["train.processes=2", "train.strategy=fsdp", "train.ema=0.5", "data.val_batch_size=30"],
        ["train.processes=2", "data.val_batch_size=30"],
        function("model"),
        function("state"),
    ],
    ids=["plain", "ema", "fsdp", "ddp", "a function's model", "a function's state"],
)
def test_a_running_scale_in_a_non_persistent_buffer_ships(project, more):
    Exported(project.train(key("model", shipping("Scaled")), *more)).assert_as_trained()


@pytest.mark.parametrize(
    "more",
    [
        ["export.max_rows=2", key("export.prepare", shipping("with_softmax"))],
        ["export.checkpoints=[3]", "data.workers=1"],
        ["data.val=null"],
        ["train.processes=2"],
        function("state"),
    ],
    ids=["capped and prepared", "not validated", "no validation data", "ddp", "a function"],
)
def test_state_that_no_checkpoint_holds_is_refused_by_name(project, more):
    exported = Exported(project.train(HIDDEN, *more))
    assert not exported.passed
    assert "is not the one that was trained" in exported.text
    assert "Training changed scale, which no checkpoint holds" in exported.text


def test_state_outside_the_model_is_refused(project):
    exported = Exported(project.train(key("model", shipping("Scaled", kept="global"))))
    assert not exported.passed
    assert "a global variable" in exported.text


def test_prepare_may_restore_what_the_checkpoint_lacks(project):
    context = project.train(HIDDEN, key("export.prepare", shipping("set_scale")))
    Exported(context).assert_as_trained()


@pytest.mark.parametrize("more", [[], ["export.max_rows=2"]], ids=["whole", "capped"])
def test_mended_code_ships_with_its_own_metrics(project, more):
    assert not Exported(project.train(HIDDEN, *more)).passed
    file = project.folder / "shipping_code.py"
    file.write_text(file.read_text().replace("self.scale = 1.0", "self.scale = 40.0"))
    exported = Exported(lifecycle.reopen(project.store, "one", [], new_code=True))
    exported.assert_own_metrics()
    assert "so its own metrics are reported" in exported.text


def test_weights_that_a_hook_changes_after_validation_are_scored_again(project):
    hooks = key("train.hooks", [shipping("Rescale")])
    context = project.train(key("model", shipping("Scaled")), hooks, "export.max_rows=2")
    Exported(context).assert_own_metrics()


def test_other_rows_than_training_saw_are_no_reason_to_refuse(project):
    rows = """
        import torch
        from tiny import Points

        def rows(path):
            points = Points(30, 1)
            return list(zip(points.points * float(open(path).read()), points.labels))
    """
    project.write("changing.py", rows)
    scale = project.write("scale.txt", "-1")
    val = {"target": "changing:rows", "args": {"path": str(scale)}}
    context = project.train("data.val=null", key("data.val", val))
    scale.write_text("1")
    Exported(context).assert_own_metrics()


def test_validation_and_the_gate_halve_batches_that_do_not_fit(project):
    large = "data.batch_size=32", "train.accumulate=4", "data.workers=1"
    exported = Exported(project.train(key("model", shipping("Cramped")), *large))
    assert exported.passed, exported.text
    assert exported.report["matches_training"] and exported.report["rows"] == 30
    assert exported.loss == pytest.approx(exported.checkpoint.metrics["loss"], rel=1e-5)


def test_rounding_on_another_device_is_no_reason_to_refuse(ship):
    def evidence(factor, rounding):
        def made(recorder, model):
            found = recorder.record(model)
            outputs, _ = run_in_eval_mode(model, recorder.inputs, 0)
            return found | {
                "outputs": summarize_outputs([factor * outputs[0]]),
                "rounding": rounding,
            }

        report = ship("Linear", only="trace", evidence=made).report
        return report["passed"], report["matches_training"]

    assert evidence(1.003, torch.finfo(torch.float32).eps) == (False, False)
    assert evidence(1.003, torch.finfo(torch.float16).eps) == (True, True)
    assert evidence(1.03, torch.finfo(torch.float16).eps) == (True, False)
    assert evidence(1.3, torch.finfo(torch.float16).eps) == (False, False)
