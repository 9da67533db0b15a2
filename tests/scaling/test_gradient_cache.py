"""A loss over the whole batch gives one update, however the batch is cut."""

import shutil
from pathlib import Path

import pytest

from tests.harness.project import assert_same_state, state_of
from tests.scaling import contrastive
from tests.scaling.support import ONE_STEP, assert_close, in_legs
from tests.training.support import curves
from trainrelay.errors import RecipeError

# An epoch's last batch has 2 samples, so that one of three ranks has only a spare.
CONTRASTIVE = (
    "model.target=contrastive:Encoder",
    "objective.target=contrastive:TwoViews",
    "data.train.args.noise=0",
    "train.optimizer.args.eps=1e-3",
    "train.local_loss=false",
    "train.epochs=1",
)


@pytest.fixture(autouse=True)
def user_code(project):
    shutil.copy(Path(contrastive.__file__), project.folder)


def test_a_loss_that_would_never_be_called_is_refused(project):
    with pytest.raises(RecipeError, match="its method loss would never be called"):
        project.train(*CONTRASTIVE, *ONE_STEP, "objective.target=contrastive:Both")


def test_ranks_and_micro_batches_give_the_update_of_the_whole_batch(project, three):
    cut = project.train(*CONTRASTIVE, *three, "train.accumulate=2").run
    whole = project.train(*CONTRASTIVE, id="whole").run
    assert_close(cut, whole)
    assert state_of(cut)["model"]["scale"] != 3
    for name in ("train/loss", "train/match"):
        assert dict(curves(cut)[name]) == pytest.approx(dict(curves(whole)[name]), rel=1e-4)


@pytest.mark.slow
def test_a_resume_with_dropout_is_exact(project, three):
    overrides = *CONTRASTIVE, *three, "train.accumulate=2", "model.args={dropout: 0.3}"
    resumed = in_legs(project, *overrides, stops=[3], legs=[(), ()])
    assert_same_state(resumed, project.train(*overrides).run)
