"""On a busy machine a healthy attempt may pass for hung too, so these allow for many retries."""

import pytest

from tests.faults import scene
from tests.faults.scene import Flow, at, at_write, hooks, resumed_from, troubled
from trainrelay.errors import Hung

IMPATIENT = "train.hang_timeout=1.5", "train.retries=20"

HANGS = {
    "trainer": [hooks(at(12, "hang"))],
    "loader worker": [troubled("train", 60, "hang"), "data.workers=1"],
    "save": [hooks(at_write("rename step-0*15", do="hang"))],
}


@pytest.mark.parametrize("what", HANGS)
def test_hang_shows_its_stacks_and_is_retried(project, assert_unharmed, caplog, what):
    run = project.train(*HANGS[what], *IMPATIENT).run
    assert "made no progress for 1.5 s, and was killed; trying again" in caplog.text
    stacks = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert any("trouble.py" in line and line.endswith(" in hang") for line in stacks)
    assert_unharmed(run)


def test_hang_that_recurs_ends_the_run(project):
    with pytest.raises(Hung, match="no progress for 1 s"):
        project.train(hooks(at(1, "hang", times=9)), "train={hang_timeout: 1, retries: 1}")
    assert scene.status(project.run()) == ("failed", "hung")
    assert resumed_from(project.run()) == [None, None]


def test_frozen_trainer_is_killed_and_retried(project, assert_unharmed):
    flow = Flow(project, hooks(at(12, "freeze_all")), *IMPATIENT)
    scene.paused_trainer(project, "frozen")
    flow.process.resume()
    assert flow.ended().code == 0 and flow.has_said("made no progress")
    assert_unharmed(project.run())
