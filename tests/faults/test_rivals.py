import os
import signal

import pytest

from tests.faults import scene
from tests.faults.scene import EVERY_FIFTH, Flow, at, at_write, hooks, resumed_from
from trainrelay.runs.report import describe


def assert_superseded(ended):
    assert (ended.code, ended.json["error"]["kind"]) == (1, "superseded"), ended.err
    assert "has taken over this run" in ended.err


def wake(flow, trainer):
    os.killpg(trainer.pid, signal.SIGCONT)
    flow.process.resume()
    return flow.ended()


def test_older_attempt_stops_while_the_newer_trains(project, assert_unharmed):
    overrides = EVERY_FIFTH, hooks(at(7, "pause", saved=5), at(19, "freeze_all", saved=15))
    older = Flow(project, *overrides)
    scene.paused_trainer(project)
    newer = Flow(project, *overrides)
    trainer, run = scene.paused_trainer(project, "frozen"), project.run()
    kept = scene.stored_files(run)
    scene.go_on(project)
    assert_superseded(older.ended())
    assert kept.items() <= scene.stored_files(run).items()
    assert scene.status(run) == ("running", None) and scene.steps(run) == [10, 15]
    assert wake(newer, trainer).code == 0
    assert resumed_from(run) == [None, 5]
    assert_unharmed(run, EVERY_FIFTH)


FROZEN = {
    "before its first step": at(0, "freeze_all", event="on_start"),
    "between saves": at(12, "freeze_all", saved=10),
    "before a commit": at_write("rename step-0*15", do="freeze_all"),
    "with deletions decided": at_write("remove step-", do="freeze_all"),
    "in its last save": at_write("rename step-0*21", do="freeze_all"),
}


@pytest.mark.parametrize("moment", FROZEN)
def test_frozen_attempt_that_wakes_later_changes_nothing(project, assert_unharmed, moment):
    overrides = EVERY_FIFTH, hooks(FROZEN[moment])
    older = Flow(project, *overrides)
    trainer = scene.paused_trainer(project, "frozen")
    run = project.train(*overrides).run
    report, files = describe(run), scene.stored_files(run)
    assert_superseded(wake(older, trainer))
    # It adds only its own time and log, which says that it was superseded.
    assert describe(run) | {key: report[key] for key in ("seconds", "stored_bytes")} == report
    assert files.items() <= scene.stored_files(run).items()
    assert_unharmed(run, EVERY_FIFTH, strays=True)


def test_superseded_attempt_is_not_retried_after_a_kill(project, assert_unharmed):
    overrides = (hooks(at(12, "pause", saved=10)),)
    older = Flow(project, *overrides)
    trainer = scene.paused_trainer(project)
    run = project.train(*overrides).run
    trainer.kill()
    assert_superseded(older.ended())
    assert resumed_from(run) == [None, 10]
    assert_unharmed(run)


def test_two_processes_with_one_id_make_one_run(project, assert_unharmed):
    project.use_mlflow()
    first, second = sorted(scene.together(project, ["one", "one"]), key=lambda each: each.code)
    assert first.code == 0, first.err
    if second.code:  # or it came so late that the training was done
        assert_superseded(second)
    assert [each.run_id for each in project.store.search()] == [first.json["run_id"]]
    assert_unharmed(project.run(), strays=True)
