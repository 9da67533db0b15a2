import signal
import time

import pytest

from tests.faults import scene
from tests.faults.scene import EVERY_FIFTH, Flow, at, hooks, resumed_from, troubled


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_the_step_and_stops(project, assert_unharmed, number):
    hook = hooks(at(11, "await_sigterm", event="before_step"))
    flow = Flow(project, hook)
    scene.paused_trainer(project)
    flow.process.send_signal(number)
    ended = flow.ended()
    assert ended.code == 128 + number and "saved step 12, and stopped" in ended.err
    assert scene.status(project.run()) == ("interrupted", "interrupted")
    run = project.train(hook).run
    assert resumed_from(run) == [None, 12]
    assert_unharmed(run)


def test_signal_to_every_process_still_saves(project, assert_unharmed):
    overrides = hooks(at(11, "terminate_everything", event="before_step")), "data.workers=1"
    assert Flow(project, *overrides).ended().code == 128 + signal.SIGTERM
    run = project.train(*overrides).run
    assert resumed_from(run) == [None, 12]
    assert_unharmed(run)


def test_signal_to_the_trainer_alone_is_not_retried(project):
    flow = Flow(project, hooks(at(12, "await_sigterm")))
    scene.paused_trainer(project).terminate()
    assert flow.ended().code == 128 + signal.SIGTERM
    assert resumed_from(project.run()) == [None] and scene.steps(project.run())[-1] == 12


def test_signal_in_validation_keeps_its_result(project, assert_unharmed):
    override = troubled("val", 45, "await_sigterm")
    flow = Flow(project, override)
    scene.paused_trainer(project)
    flow.process.terminate()
    assert flow.ended().code == 128 + signal.SIGTERM
    run = project.train(override).run
    assert resumed_from(run) == [None, 14]
    assert_unharmed(run)


def test_signal_before_training_has_begun(project, assert_unharmed):
    hook = hooks(at(0, "pause", event="on_start"))
    flow = Flow(project, hook)
    scene.paused_trainer(project)
    flow.process.terminate()
    assert flow.ended().code == 128 + signal.SIGTERM
    assert scene.status(project.run()) == ("interrupted", "interrupted")
    assert_unharmed(project.train(hook).run)


def test_second_signal_stops_a_stuck_trainer(project, assert_unharmed):
    hook = hooks(at(12, "pause", saved=10))
    flow = Flow(project, hook)
    scene.paused_trainer(project)
    flow.process.send_signal(signal.SIGINT)
    scene.wait_until(lambda: flow.has_said("to stop at once, send the signal again"))
    time.sleep(1.1)  # two signals within a second count as one
    flow.process.send_signal(signal.SIGINT)
    assert flow.ended().code == 128 + signal.SIGINT
    run = project.train(hook).run
    assert resumed_from(run) == [None, 10]
    assert_unharmed(run)


def test_signal_in_an_outage_says_that_the_save_failed(project, assert_unharmed):
    overrides = EVERY_FIFTH, hooks(at(12, "await_sigterm", saved=10)), "checkpoint.outage=0.5"
    flow = Flow(project, *overrides)
    scene.paused_trainer(project)
    folder = project.run().files.root
    away = folder.rename(project.root / "away")
    flow.process.terminate()
    ended = flow.ended()
    assert ended.code == 128 + signal.SIGTERM and "saved step" not in ended.err
    assert "the training process failed as it stopped" in ended.err
    away.rename(folder)
    assert_unharmed(project.train(*overrides).run, EVERY_FIFTH)
