import signal

import pytest

from tests.faults import scene
from tests.faults.scene import EVERY_FIFTH, Flow, at, at_write, hooks, resumed_from, troubled
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Killed
from trainrelay.runs.cleanup import free_checkpoints

# Where the kill lands, and the steps that the next attempt may then start from.
MOMENTS = {
    "before the first step": (lambda do: hooks(at(0, do, event="on_start")), {None}),
    "before the first checkpoint": (lambda do: hooks(at(3, do)), {None}),
    "in the first save": (lambda do: hooks(at_write("rename step-", do=do)), {None}),
    "just after the first commit": (lambda do: hooks(at_write("remove .*partial", 3, do)), {5}),
    "with a shard unfinished": (lambda do: hooks(at_write("rename .*safet", 3, do)), {5}),
    "with a manifest unfinished": (lambda do: hooks(at_write("rename step-", 2, do)), {5}),
    "before a deletion": (lambda do: hooks(at_write("remove step-", do=do)), {10}),
    "in mid-deletion": (lambda do: hooks(at_write("remove .*safet", 2, do)), {10}),
    "at an epoch's end": (lambda do: hooks(at(14, do, saved=10)), {10}),
    "at an epoch's start": (lambda do: hooks(at(7, do, event="before_step", saved=7)), {7}),
    "in validation": (lambda do: troubled("val", 45, do), {7, 10}),
    "after validation": (lambda do: hooks(at(14, do, event="after_validation", saved=10)), {10}),
    "after the last step": (lambda do: hooks(at(21, do, event="on_end", saved=20)), {20}),
    "in the last save": (lambda do: hooks(at_write("rename step-0*21", do=do)), {20}),
}


# A moment leaves the same files behind whether the trainer dies alone or with its whole tree, so
# the next test covers the recovery from each. Here the flow survives, and must notice the death.
@pytest.mark.parametrize(
    "moment", ["before the first step", "with a shard unfinished", "in the last save"]
)
def test_killed_trainer_is_retried(project, assert_unharmed, caplog, moment):
    override, starts = MOMENTS[moment]
    run = project.train(override("kill")).run
    assert "the training process was killed by SIGKILL (out of memory?); trying" in caplog.text
    _, second = resumed_from(run)
    assert second in starts
    assert_unharmed(run)


@pytest.mark.parametrize("moment", MOMENTS)
def test_killed_process_tree_is_resumed(project, assert_unharmed, moment):
    override, starts = MOMENTS[moment]
    assert Flow(project, override("kill_all")).ended().code == -signal.SIGKILL
    assert scene.status(project.run()) == ("interrupted", "killed")
    run = project.train(override("kill_all")).run
    _, second = resumed_from(run)
    assert second in starts
    assert_unharmed(run)


def test_kill_before_each_write_of_the_last_save_and_its_deletions(project, assert_unharmed):
    project.train(EVERY_FIFTH, hooks({"target": "trouble:ListWrites"}), id="listed")
    writes = (project.folder / "writes").read_text().splitlines()
    commit = writes.index("rename step-00000021.json")
    first = max(n for n, write in enumerate(writes[:commit]) if write.startswith("create"))
    first -= 3 * len(read_history(project.run("listed")).choose(21).shards)
    assert writes[first].startswith("create") and "remove step-00000015.json" in writes[first:]
    for index in range(first, len(writes)):
        (project.folder / "write.count").unlink(missing_ok=True)
        run = project.train(EVERY_FIFTH, hooks(at_write(nth=index + 1)), id=str(index)).run
        assert resumed_from(run) == [None, 21 if index > commit else 20], writes[index]
        assert scene.steps(run) == [20, 21]
        assert_unharmed(run, EVERY_FIFTH)


def test_three_kills_in_one_run_with_workers(project, assert_unharmed):
    kills = hooks(at(8, "kill", saved=7), at(12, "kill_all", saved=10), at(17, "kill", saved=15))
    assert Flow(project, kills, "data.workers=2").ended().code == -signal.SIGKILL
    run = project.train(kills, "data.workers=2").run
    assert resumed_from(run) == [None, 7, 10, 15]
    assert_unharmed(run)


def test_trainer_and_workers_die_with_the_flow(project, assert_unharmed):
    overrides = hooks(at(12, "kill_flow", saved=10)), "data.workers=2"
    assert Flow(project, *overrides).ended().code == -signal.SIGKILL
    scene.wait_until(lambda: not scene.processes_of(project))
    assert_unharmed(project.train(*overrides).run)


def test_killed_loader_worker_is_retried(project, assert_unharmed):
    run = project.train(troubled("train", 60), "data.workers=1").run
    assert len(resumed_from(run)) == 2
    assert_unharmed(run)


def test_segmentation_fault_shows_its_place_and_is_retried(project, assert_unharmed, caplog):
    run = project.train(hooks(at(12, "segfault"))).run
    assert "was killed by SIGSEGV" in caplog.text and "in segfault" in caplog.text
    assert_unharmed(run)


STAGES = "stages=[{name: head, train: {epochs: 1, freeze: [body]}}, {train: {epochs: 2}}]"


@pytest.mark.parametrize("step", [7, 8, 12])
def test_kill_around_a_change_of_stage(project, assert_unharmed, step):
    run = project.train(STAGES, hooks(at(step))).run
    assert len(resumed_from(run)) == 3
    assert_unharmed(run, STAGES)


def test_finished_training_is_not_repeated(project):
    run = project.train().run
    before = scene.stored_files(run)
    project.train()
    assert resumed_from(run) == [None] and scene.stored_files(run) == before


def test_kill_that_recurs_uses_up_the_retries(project, assert_unharmed):
    overrides = hooks(at(12, times=3, saved=10)), "train.retries=1"
    with pytest.raises(Killed, match=r"killed by SIGKILL \(out of memory\?\)"):
        project.train(*overrides)
    assert resumed_from(project.run()) == [None, 10, 10]
    assert scene.status(project.run()) == ("failed", "killed")
    assert_unharmed(project.train(*overrides).run)


def test_progress_resets_the_retries(project, assert_unharmed):
    kills = hooks(*(at(step + 1, saved=step) for step in (5, 10, 15, 20)))
    run = project.train(EVERY_FIFTH, kills, "train.retries=1").run
    assert resumed_from(run) == [None, 5, 10, 15, 20]
    assert_unharmed(run, EVERY_FIFTH)


def test_interrupted_dropping_of_optimizer_state_is_no_damage(project, monkeypatch):
    context = project.train("checkpoint.drop_optimizer=true")
    files = type(project.run().files)
    delete = files.delete

    def die(self, path):
        delete(self, path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "delete", die)
        free_checkpoints(context)
    assert scene.damage(context.run) == []
    free_checkpoints(project.train("checkpoint.drop_optimizer=true"))
    history = read_history(context.run)
    shards = [(s.group, s.path(c.attempt) in history.files) for c in history.live for s in c.shards]
    assert set(shards) == {("model", True), ("optimizer", False)}
