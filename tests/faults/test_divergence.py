import pytest
import torch

from tests.faults import scene
from tests.faults.scene import EVERY_FIFTH, at, hooks, resumed_from
from tests.harness.project import state_of
from trainrelay.errors import Diverged

ALWAYS = 1000
POISONS = {
    "loss": (at(11, "poison_batch", event="before_step", times=ALWAYS), "loss is nan in step 12"),
    "weights": (at(15, "poison_weights", times=ALWAYS), "head.1.weight holds NaN .* step 15"),
    "buffer": (at(12, "poison_statistics", times=ALWAYS), "running_var holds NaN .* step 15"),
}


@pytest.mark.parametrize("what", POISONS)
def test_nan_stops_the_run_and_evicts_no_healthy_checkpoint(project, what):
    hook, message = POISONS[what]
    with pytest.raises(Diverged, match=message):
        project.train(EVERY_FIFTH, hooks(hook), "checkpoint.keep.last=1")
    run = project.run()
    assert scene.status(run) == ("failed", "diverged")
    assert scene.steps(run) == [10] and scene.damage(run) == []
    assert all(tensor.isfinite().all() for tensor in state_of(run)["model"].values())
    assert len(resumed_from(run)) <= 3, "it does not use up the retries"


def test_nan_that_does_not_recur_changes_nothing(project, assert_unharmed):
    run = project.train(hooks(at(11, "poison_batch", event="before_step"))).run
    assert resumed_from(run) == [None, 10]
    assert_unharmed(run)


def test_step_that_the_scaler_skips_is_no_fault(project):
    recipe = "train.precision=fp16", "objective.target=trouble:Overflowing"
    run = project.train(*recipe, id="plain").run
    assert resumed_from(run) == [None]
    state = state_of(run)
    assert state["optimizer"]["state"][0]["step"] < 21 and state["scaler"]["scale"] < 2**16
    twin = project.train(*recipe, hooks(at(12, saved=10))).run
    assert resumed_from(twin) == [None, 10]
    for key, value in state_of(twin)["model"].items():
        assert torch.equal(value, state["model"][key]) and value.isfinite().all()
