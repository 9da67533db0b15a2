import signal

import pytest

from tests.faults import scene
from tests.faults.scene import EVERY_FIFTH, Flow, at, at_write, hooks, resumed_from
from tests.scaling.support import ONE_STEP, notes, only, ranked
from trainrelay.errors import CodeError, Diverged, Interrupted

# What goes wrong, what is said of it, and the steps that the next attempt may start from.
FAULTS = {
    "a rank is killed in a step": (
        only(1, at(12, event="before_step", saved=10)),
        "the training process of rank 1 was killed by SIGKILL",
        {10},
    ),
    "a rank is killed in a save": (
        only(2, at_write("rename .*safet", 3)),
        "the training process of rank 2 was killed by SIGKILL",
        {5},
    ),
    "rank 0 is killed before the manifest": (
        only(0, at_write("rename step-", 2)),
        "the training process of rank 0 was killed by SIGKILL",
        {5},
    ),
    "the launcher is killed": (
        only(1, at(12, "kill_parent", saved=10)),
        "the training process was killed by SIGKILL",
        {10},
    ),
    "a rank raises": (only(2, at(12, "fail", saved=10)), "ConnectionResetError in step 12", {10}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_changes_nothing(project, assert_unharmed, caplog, three, fault):
    hook, said, starts = FAULTS[fault]
    run = project.train(*three, hooks(hook)).run
    assert said in caplog.text
    _, second = resumed_from(run)
    assert second in starts
    assert_unharmed(run, *three)


def test_a_frozen_rank_is_a_hang(project, assert_unharmed, caplog, three):
    frozen = hooks(only(1, at(12, "freeze", saved=10)))
    run = project.train(*three, frozen, "train.hang_timeout=3").run
    assert "made no progress for 3 s, and was killed" in caplog.text
    assert resumed_from(run)[-1] >= 10
    assert_unharmed(run, *three)


def test_a_rank_with_loader_workers_is_killed(project, assert_unharmed):
    run = project.train("train.processes=3", "data.workers=1", hooks(only(2, at(12)))).run
    assert len(resumed_from(run)) == 2
    assert_unharmed(run, "train.processes=3", "train.strategy=ddp")


def test_all_save_and_stop_when_one_gets_the_signal(project, assert_unharmed, three):
    overrides = *three, hooks(only(2, ranked("Leave", steps=[12])))
    with pytest.raises(Interrupted):
        project.train(*overrides)
    run = project.train(*overrides).run
    assert resumed_from(run) == [None, 12]
    assert_unharmed(run, *three)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_flow_reaches_every_rank(project, assert_unharmed, number):
    three = "train.processes=3", "train.strategy=ddp"
    overrides = *three, hooks(only(1, at(12, "await_sigterm", saved=10)))
    flow = Flow(project, *overrides)
    scene.paused_trainer(project)
    flow.process.send_signal(number)
    flow.ended()
    scene.wait_until(lambda: not scene.processes_of(project))
    run = project.train(*overrides).run
    assert resumed_from(run) == [None, 12 if number == signal.SIGTERM else 10]
    assert_unharmed(run, *three)


def test_all_fall_back_when_one_sees_damage(project, assert_unharmed, caplog, three):
    trouble = hooks(only(1, at(12, saved=10)), only(2, ranked("BadCable")))
    run = project.train(*three, trouble).run
    assert caplog.text.count("the checkpoint at step 10 is damaged") == 1
    assert resumed_from(run) == [None, 7]
    assert_unharmed(run, *three)


def test_a_part_that_rots_after_the_last_save_is_noticed(project, assert_unharmed, caplog, three):
    run = project.train(*three, hooks(only(2, at(14, "rot_when_verified", event="on_end")))).run
    assert "the last checkpoint was damaged after it was saved" in caplog.text
    assert_unharmed(run, *three)


def test_a_bug_in_one_rank_is_shown_and_tried_only_twice(project, caplog):
    with pytest.raises(CodeError, match=r"(?s)trouble\.py.*the file server hiccupped"):
        project.train("train.processes=3", hooks(only(1, at(3, "fail", times=9))))
    assert len(resumed_from(project.run())) == 2
    assert "lost the others" not in caplog.text


def test_a_bad_batch_in_one_rank_stops_all_before_it_is_saved(project, three):
    poison = only(1, at(9, "poison_batch", event="before_step", times=9))
    with pytest.raises(Diverged, match="the loss is nan in step 10"):
        project.train(*three, EVERY_FIFTH, hooks(poison))
    assert scene.steps(project.run()) == [5]


def test_every_rank_runs_its_exit_handlers(project):
    project.train(*ONE_STEP, "train.processes=3", hooks(ranked("AtExit")))
    assert len({each["pid"] for each in notes(project, "exits")}) == 3
