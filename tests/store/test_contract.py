"""What every store does alike."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from trainrelay import Checkpointer
from trainrelay.checkpoint import io_threads
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.checkpoint.save import snapshot
from trainrelay.errors import Superseded, UsageError
from trainrelay.store.base import ID_TAG, Point
from trainrelay.store.lookup import find_checkpoint_run, find_run
from trainrelay.store.status import RunOutcome, mark_running, read_status, record_outcome


def at_once(job, count=4):
    barrier = threading.Barrier(count)

    def racer(number):
        barrier.wait()
        return job(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(racer, range(count)))


def test_files_are_put_replaced_and_read(run, tmp_path):
    (source := tmp_path / "other name").write_bytes(b"from a file")
    files = run.files

    files.put("top", b"first")
    files.put("top", b"second")
    files.put("a/b/copied", source)
    files.put("a/empty", b"")

    assert [files.get(path) for path in ("top", "a/b/copied", "a/empty")] == [
        b"second",
        b"from a file",
        b"",
    ]
    assert files.get("a/absent") is None
    assert files.get("absent/absent") is None
    assert files.local("a/b/copied").read_bytes() == b"from a file"


def test_listing_and_deleting_touch_no_neighbour(run):
    files = run.files
    for path in ("a/file", "a/file2", "a/deep/file", "ab/file"):
        files.put(path, b"x")
    assert files.list("a") == ["a/deep/file", "a/file", "a/file2"]

    for path in ("a/file", "a/file", "a/deep/file"):
        files.delete(path)

    assert files.list("a") == ["a/file2"]
    assert files.list("ab") == ["ab/file"]
    assert files.list("absent") == []


def test_file_names_stay_text(run):
    paths = sorted(f"code/{name}.py" for name in ("a b", "é", "a+b", "a&b=c", "a'b"))
    for path in paths:
        run.files.put(path, path.encode())

    assert run.files.list("code") == paths
    assert [run.files.get(path).decode() for path in paths] == paths
    for path in paths:
        run.files.delete(path)
    assert run.files.list("code") == []


def test_a_file_name_that_a_url_would_change_is_refused(remote, name):
    files = remote.store.open(name, "one").files
    for path in ("a#b", "a?b", "a%20b"):
        with pytest.raises(UsageError, match="rename it without"):
            files.put(path, b"")


def test_a_record_is_written_once(run):
    assert run.record("key.0001", "first") == "first"
    assert run.record("key.0001", "second") == "first"
    assert run.record("key.0001", "first") == "first"
    assert run.info().records == {"key.0001": "first"}


def test_a_race_for_a_record_has_one_winner_whom_all_are_told_of(run):
    for key in (f"race.{turn}" for turn in range(5)):
        told = at_once(lambda number, key=key: run.record(key, f"token {number}"))

        assert set(told) == {run.info().records[key]}


def test_claims_at_once_get_a_number_each(run):
    assert sorted(at_once(lambda _: records.claim(run))) == [1, 2, 3, 4]
    with pytest.raises(Superseded, match="attempt 4 has taken over"):
        records.claim(run, after=3)
    assert records.claim(run, after=4) == 5


def test_the_same_id_at_once_in_a_new_experiment_is_one_run(store, name):
    opened = at_once(lambda _: store.open(name, name).run_id)

    assert set(opened) == {store.open(name, name).run_id}
    assert [each.run_id for each in store.search(name)] == opened[:1]


def test_an_id_is_found_under_each_name_that_has_it(store, name):
    first, second = store.open(name, name), store.open(f"{name}-other", name)

    assert [each.run_id for each in store.search(name)] == [second.run_id, first.run_id]
    assert find_run(store, first.run_id).info().name == name
    with pytest.raises(UsageError, match=f"several runs.*{first.run_id}"):
        find_run(store, name)
    with pytest.raises(UsageError, match="no run absent in"):
        find_run(store, "absent")


def test_names_and_ids_stay_text(store, name):
    ids = [f"{name}{tail}" for tail in ("' OR '1'='1", "/../é%", "_`@best")]
    runs = [store.open(f"../{name} '%", id) for id in ids]

    for id, run in zip(ids, runs, strict=True):
        assert run.info().tags[ID_TAG] == id
        found, which = find_checkpoint_run(store, id)
        assert (found.run_id, which) == (run.run_id, "best")
    assert find_checkpoint_run(store, f"{ids[2]}@12")[1] == 12
    assert store.search(f"{name}%") == []


def test_parameters_keep_their_first_value_and_are_no_records(run):
    run.set_parameters({"acc@1": "x" * 7000, "../lr": "1", **{f"p{n}": "" for n in range(120)}})
    run.set_parameters({"../lr": "2", "new": "3"})

    assert run.info().records == {}


def test_the_last_step_of_a_curve_is_found_under_its_own_name(run):
    names = ["val/acc@1", "/loss", "a//b/", "..", "é: x"]
    assert not run.logged()

    run.log([Point(name, 1.0, step, 0.0) for name in names for step in (1, 7)])
    run.log([Point("wild", float(value), 9, 0.0) for value in ("nan", "inf")])

    assert [run.logged().get(name) for name in [*names, "wild", "absent"]] == [7] * 5 + [9, None]


def test_a_long_error_fits_the_status_and_a_later_status_clears_it(run):
    record_outcome(
        run, RunOutcome("failed", {"kind": "exception", "message": f"start{'é' * 9000}end"})
    )
    status, error = read_status(run.info())
    assert (status, error["message"][:5], error["message"][-3:]) == ("failed", "start", "end")

    mark_running(run)
    assert read_status(run.info()) == ("running", None)


def test_a_run_reaches_a_child_process_by_pickle(run):
    run.files.put("file", b"content")

    assert pickle.loads(pickle.dumps(run)).files.get("file") == b"content"


def test_shards_go_up_and_come_down_in_threads(store, name, monkeypatch):
    monkeypatch.setattr(snapshot, "SHARD_BYTES", 64)
    monkeypatch.setattr(io_threads, "_BYTES_A_THREAD", 64)
    saved, restored = torch.nn.Linear(9, 8), torch.nn.Linear(9, 8)
    folder = getattr(store, "root", None)

    with Checkpointer(name, {"model": saved}, folder=folder) as checkpointer:
        checkpointer.save(checkpointer.restore() + 1)

    assert Checkpointer(name, {"model": restored}, folder=folder).restore() == 1
    torch.testing.assert_close(restored.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert len(read_history(store.open(name, name)).live[0].shards) > io_threads.THREADS


def test_checkpoints_are_pruned_and_a_damaged_one_is_passed_over(store, name):
    model = torch.nn.Linear(1, 1)

    def checkpointer():
        return Checkpointer(name, {"model": model}, folder=getattr(store, "root", None))

    with checkpointer() as first:
        first.restore()
        for step in (1, 2, 3):
            torch.nn.init.constant_(model.weight, step)
            first.save(step)
    run = store.open(name, name)
    older, newest = read_history(run).live
    assert len(run.files.list("checkpoints")) == 4

    run.files.put(newest.shard_paths[0], b"damage")
    assert [bool(each["damage"]) for each in verify_checkpoints(run)] == [False, True]
    with checkpointer() as second:
        assert (second.restore(), model.weight.item()) == (2, 2)

    assert run.files.list("checkpoints") == [*older.shard_paths, older.position.path]
