import pytest
import torch

from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.checkpoint.restore import read_state, read_weights
from trainrelay.checkpoint.weights import write_weights
from trainrelay.errors import Damaged, StateError, Superseded, TrainrelayError, UsageError
from trainrelay.recipe.schema import KeepConfig
from trainrelay.store.local_files import LocalFiles

DAMAGE = [("shard", how) for how in ("flip", "cut", "empty", "remove")]
DAMAGE += [("manifest", how) for how in ("flip", "cut", "empty")]


def path_of(checkpoint, part):
    return checkpoint.shard_paths[0] if part == "shard" else checkpoint.position.path


def damaged_steps(run):
    return [each["step"] for each in verify_checkpoints(run) if each["damage"]]


@pytest.mark.parametrize(("part", "how"), DAMAGE)
def test_damaged_newest_checkpoint_falls_back_and_says_so(start, run, harm, caplog, part, how):
    path = path_of(start().save_all([None] * 3)[-1], part)
    harm(path, how)
    (verdict,) = verify_checkpoints(run)[1]["damage"]
    assert (damaged_steps(run), verdict.split()[0]) == ([3], path)

    assert start().restored["model"]["step"].tolist() == [2, 1]

    assert caplog.messages == [
        f"the checkpoint at step 3 is damaged: {verdict}",
        "falling back to the checkpoint at step 2",
    ]


def test_a_manifest_under_another_steps_name_is_damage(start, run):
    older, newer = start().save_all([None] * 2)
    run.files.put(newer.position.path, run.files.get(older.position.path))

    assert damaged_steps(run) == [2]


def test_when_all_are_damaged_nothing_restarts_and_a_backup_mends_it(start, run, harm):
    older, newer = start().save_all([None] * 2)
    harm(older.position.path)
    harm(newer.shard_paths[0])
    files = run.files.list("checkpoints")

    with pytest.raises(Damaged, match=r"(?s)every checkpoint.*step 2: .*step 1: "):
        start()

    assert run.files.list("checkpoints") == files
    harm(newer.shard_paths[0])  # flips the bit back
    assert start().restored["model"]["step"].tolist() == [2, 1]


def test_only_a_run_that_never_committed_starts_at_step_0(start, run):
    start()
    training = start()
    assert training.restored is None
    training.save(1)
    for path in run.files.list("checkpoints"):
        run.files.delete(path)

    for read in (start, lambda: verify_checkpoints(run), lambda: read_history(run).choose("best")):
        with pytest.raises(Damaged, match="has committed checkpoints, but the store lists none"):
            read()


def test_abandoned_steps_are_not_resumed_or_best_and_push_nothing_out(start, run, harm):
    saved = start(last=4).save_all([5, 1, 8, 9])
    for each in saved[2:]:
        harm(each.shard_paths[0])
    start()
    for each in saved[2:]:
        harm(each.shard_paths[0])  # intact again, and abandoned all the same

    training = start()
    assert training.restored["model"]["step"].tolist() == [2, 1]
    assert read_history(run).best == 1
    training.save(3, 2)

    assert (training.steps, training.strays) == ([1, 2, 3], [])
    assert read_history(run).choose("latest").attempt == 3
    assert training.attempt.finish() == (3, 1)


def test_one_damaged_file_never_takes_two_checkpoints_in_a_row(start, run, harm):
    training = start(last=4)
    saved = [training.save(step, model={"same": torch.ones(2)}) for step in (1, 2, 3, 4)]

    harm(saved[-1].shard_paths[0])

    assert damaged_steps(run) == [2, 4]


def test_finishing_fails_on_a_damaged_last_checkpoint(start, harm):
    training = start()
    harm(training.save_all([1, 2])[-1].shard_paths[0])

    with pytest.raises(TrainrelayError, match="the last checkpoint was damaged"):
        training.attempt.finish()


def test_finishing_names_the_next_best_in_place_of_a_damaged_one(start, harm, caplog):
    training = start()
    harm(training.save_all([9, 1, 3, 2])[0].position.path)

    assert training.attempt.finish() == (4, 3)
    assert "step 1 was the best, but is lost; step 3 is next" in caplog.messages


def test_an_older_checkpoint_that_is_lost_is_reported(start, harm, caplog):
    harm(start().save_all([9, 1, 1])[0].position.path)

    assert start().restored["model"]["step"].tolist() == [3, 1]
    assert "the checkpoint at step 1 is lost" in caplog.text


def test_verify_misses_the_manifest_of_the_best_and_of_the_last_step(start, run, harm):
    training = start()
    saved = training.save_all([9, 1, 1])
    records.record_result(run, 0, training.attempt.finish())

    harm(saved[0].position.path, "remove")
    harm(saved[2].position.path, "remove")

    assert damaged_steps(run) == [1, 3]
    with pytest.raises(Damaged, match="step 3 is damaged: its manifest is missing"):
        read_history(run).choose("latest")


def test_no_other_checkpoint_stands_in_for_the_one_that_was_asked_for(start, run, harm, tmp_path):
    with pytest.raises(UsageError, match="no checkpoint yet"):
        read_history(run).choose("best")
    saved = start().save_all([9, 1, 1, 1])
    choose, out = read_history(run).choose, tmp_path / "out" / "weights.safetensors"
    assert [choose(which).step for which in ("best", "latest", 3)] == [1, 4, 3]
    with pytest.raises(UsageError, match="no checkpoint at step 2; it has: 1, 3, 4"):
        choose(2)
    out.parent.mkdir()
    out.write_bytes(b"earlier")
    harm(saved[0].shard_paths[0])

    with pytest.raises(Damaged, match="does not match its digest"):
        write_weights(run.files, choose("best"), out)
    with pytest.raises(StateError, match="has no ema; its objects are model"):
        read_weights(run.files, choose("latest"), "ema")

    assert [file.read_bytes() for file in out.parent.iterdir()] == [b"earlier"]


def test_what_a_later_attempt_pruned_is_no_damage(start, run, caplog):
    start().save_all([None] * 2)
    slow = Attempt(run, records.claim(run), KeepConfig())

    def read(checkpoint):
        start().save_all([None] * 2, first=3)
        return read_state(run.files, checkpoint)

    with pytest.raises(Superseded):
        slow.resume(read)
    assert not caplog.messages


def test_a_reader_that_training_overtakes_looks_again(start, run, monkeypatch):
    training = start(last=1)
    training.save(1)
    listed = LocalFiles.list

    def overtaken(files, folder):
        monkeypatch.undo()
        paths = listed(files, folder)
        training.save(2)
        return paths

    monkeypatch.setattr(LocalFiles, "list", overtaken)

    assert verify_checkpoints(run) == [{"step": 2, "damage": []}]
