import shutil

import pytest

from tests.faults import scene
from tests.faults.scene import EVERY_FIFTH, at, hooks, manifest_file, resumed_from, shard_file
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Damaged, Killed
from trainrelay.runs.report import describe

STOP = hooks(at(17, saved=15))


def stopped(project, *overrides):
    with pytest.raises(Killed):
        project.train(*overrides, "train.retries=0")
    return project.run()


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


DAMAGE = {
    "flipped bit in the weights": lambda run: scene.flip_a_bit(shard_file(run, 15)),
    "flipped bit in the optimizer": lambda run: scene.flip_a_bit(shard_file(run, 15, "optimizer")),
    "truncated shard": lambda run: truncate(shard_file(run, 15)),
    "missing shard": lambda run: shard_file(run, 15).unlink(),
    "flipped bit in the manifest": lambda run: scene.flip_a_bit(manifest_file(run, 15)),
    "truncated manifest": lambda run: truncate(manifest_file(run, 15)),
    "empty manifest": lambda run: manifest_file(run, 15).write_bytes(b""),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_damaged_newest_checkpoint_falls_back(project, assert_unharmed, caplog, how):
    run = stopped(project, EVERY_FIFTH, STOP)
    DAMAGE[how](run)
    project.train(EVERY_FIFTH, STOP)
    assert "the checkpoint at step 15 is damaged: checkpoints/attempt-0001/" in caplog.text
    assert "falling back to the checkpoint at step 10" in caplog.text
    assert resumed_from(run) == [None, 10]
    assert_unharmed(run, EVERY_FIFTH)


def test_all_damaged_is_an_error_until_a_backup_is_restored(project, assert_unharmed):
    run = stopped(project, EVERY_FIFTH, STOP)
    backup = scene.stored_files(run)
    scene.flip_a_bit(shard_file(run, 10))
    truncate(manifest_file(run, 15))
    damaged = scene.stored_files(run)
    with pytest.raises(Damaged, match=r"(?s)every checkpoint.*step 15: .*step 10: "):
        project.train(EVERY_FIFTH, STOP)
    assert len(resumed_from(run)) == 2, "another try cannot help"
    assert scene.status(run) == ("failed", "damaged") and scene.stored_files(run) == damaged
    for path, content in backup.items():
        run.files.put(path, content)
    project.train(EVERY_FIFTH, STOP)
    assert resumed_from(run)[-1] == 15
    assert_unharmed(run, EVERY_FIFTH)


def test_run_whose_checkpoints_are_gone_is_not_restarted(project):
    run = stopped(project, STOP)
    shutil.rmtree(run.files.local("checkpoints"))
    with pytest.raises(Damaged, match="never restarted from step 0"):
        project.train(STOP)
    assert scene.stored_files(run) == {}


def test_last_checkpoint_damaged_as_it_lands_is_made_again(project, assert_unharmed, caplog):
    run = project.train(EVERY_FIFTH, hooks(scene.at_write("rename step-0*21", do="rot"))).run
    assert "the last checkpoint was damaged after it was saved" in caplog.text
    assert resumed_from(run) == [None, 20]
    assert_unharmed(run, EVERY_FIFTH)


def test_damaged_start_of_the_next_stage_is_named(project):
    overrides = "stages=[{train: {epochs: 1}}, {train: {epochs: 1}}]", hooks(at(8))
    scene.flip_a_bit(shard_file(stopped(project, *overrides), 7))
    with pytest.raises(Damaged, match="starts from the last one's best checkpoint, at step 7"):
        project.train(*overrides)


def test_abandoned_steps_are_not_resumed_not_best_and_evict_nothing(project, assert_unharmed):
    """The first attempt's steps 15 and 20 are damaged, and are mended once they are abandoned."""
    recipe = "monitor={metric: loss, every: {steps: 5}}", "checkpoint.every={steps: 1000}"
    kills = hooks(
        at(21, saved=20),
        at(10, event="before_step", skip=1),
        at(13, saved=12, skip=1),
    )
    run = stopped(project, *recipe, kills, "checkpoint.keep.last=3")
    assert (scene.steps(run), read_history(run).best) == ([10, 15, 20], 20)
    files = [shard_file(run, step) for step in (15, 20)]
    for file in files:
        scene.flip_a_bit(file)
    stopped(project, *recipe, kills)
    for file in files:
        scene.flip_a_bit(file)
    assert all(file.exists() for file in files)
    report = describe(run)
    assert [(each["step"], each["best"]) for each in report["checkpoints"]] == [(10, True)]

    stopped(project, *recipe, kills, "checkpoint.every={steps: 12}")
    assert resumed_from(run) == [None, 10, 10]
    assert scene.steps(run) == [10, 12] and scene.damage(run) == []
    assert not any(file.exists() for file in files)

    project.train(*recipe, kills)
    assert resumed_from(run)[-1] == 12
    assert_unharmed(run, *recipe)
