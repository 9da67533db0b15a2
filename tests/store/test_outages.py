"""A store that fails is never taken for one that holds damage, or nothing."""

import errno
import logging
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

from trainrelay import Checkpointer
from trainrelay.checkpoint.io_threads import in_threads
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import read_state
from trainrelay.errors import Damaged, Outage
from trainrelay.recipe.schema import KeepConfig
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.lookup import default_store
from trainrelay.store.outage_retry import OutageRetry, with_retry, without_retry

# A listing has the file's name in its query, and a transfer at the end of its path.
SHARD, MANIFEST, LISTING = r"^[^?]*\.safetensors$", r"^[^?]*\.json$", r"\?(path|list-type)="


class Changing:
    def state_dict(self):
        return {"noise": torch.rand(4)}

    def load_state_dict(self, state):
        pass


def trained(store, name, steps=(1, 2)):
    objects = {"model": Changing()}
    checkpointer = Checkpointer(name, objects, folder=getattr(store, "root", None))
    checkpointer.restore()
    for step in steps:
        checkpointer.save(step)
    checkpointer.wait()
    return store.open(name, name), checkpointer


def resume(run):
    attempt = Attempt(run, records.claim(run), KeepConfig())
    attempt.resume(lambda checkpoint: read_state(run.files, checkpoint))
    return attempt.live[-1].step


def test_a_failed_read_is_an_outage_that_abandons_nothing(remote, name):
    run, _ = trained(remote.store, name)
    before = run.files.list("checkpoints")
    faults = [(how, SHARD) for how in (503, 404, "drop", "cut")]
    faults += [(503, MANIFEST), (503, LISTING), (404, LISTING), ("cut", LISTING)]
    # With proxied artifacts, the last of these is the failure of S3 behind a healthy server.
    cases = [(remote.files, *fault) for fault in faults] + [(remote.s3, 503, SHARD)]

    for proxy, how, pattern in cases:
        fault = proxy.fail(how, "GET", pattern)
        with pytest.raises(Outage, match=r"cannot (download|list) "):
            resume(run)
        assert fault.hits
        proxy.heal()

    assert list(records.resume_points(run.info().records)) == [1]
    assert (resume(run), run.files.list("checkpoints")) == (2, before)


def test_a_failed_download_names_the_answer(remote, name):
    run = remote.store.open(name, name)
    run.files.put("a.json", b"{}")
    remote.files.fail(503, "GET", MANIFEST)

    with pytest.raises(Outage, match=r"cannot download a\.json \(MLflow at http.*\): .*\b503\b"):
        run.files.get("a.json")


def test_one_garbled_download_is_read_again(remote, name, caplog):
    run, _ = trained(remote.store, name)
    faults = [remote.files.fail("flip", "GET", each, times=1) for each in (SHARD, MANIFEST)]

    assert resume(with_retry(run, OutageRetry(60))) == 2
    assert [fault.hits for fault in faults] == [1, 1]
    assert "damaged" not in caplog.text


def test_a_save_rides_out_failed_calls_and_lost_answers(remote, name, caplog):
    run, checkpointer = trained(remote.store, name)
    faults = [
        remote.files.fail(503, "PUT", SHARD, times=2),
        remote.files.fail(500, "PUT", MANIFEST, times=1, after=True),
        remote.front.fail("drop", "GET", "runs/get", times=1),
        remote.s3.fail(503, "POST", "delete", times=1, after=True),
    ]

    checkpointer.save(3)
    checkpointer.wait()

    assert [fault.hits for fault in faults] == [2, 1, 1, 1]
    assert re.search(r"cannot upload .*503.*Trying again for up to \d+ s", caplog.text)
    history = read_history(run)
    assert ([each.step for each in history.live], len(history.files)) == ([2, 3], 4)
    assert resume(run) == 3


def test_a_claim_or_an_open_whose_answer_was_lost_happens_once(remote, name):
    remote.store.open(name, "another")
    outage_retry = OutageRetry(60)
    remote.front.fail(503, "POST", "runs/create", times=1, after=True)
    remote.front.fail("drop", "POST", "log-parameter", times=1, after=True)
    run = with_retry(outage_retry(remote.store.open, name, name), outage_retry)
    remote.front.fail("drop", "POST", "log-parameter", times=1, after=True)
    remote.front.fail(503, "POST", "log-parameter", times=1)

    assert [records.claim(run), records.claim(run)] == [1, 2]
    assert [each.run_id for each in remote.store.search(name)] == [run.run_id]


def test_an_open_goes_on_if_another_has_just_named_the_ledger(remote, name):
    fault = remote.front.fail(400, "POST", "set-experiment-tag", after=True)

    assert remote.store.open(name, "id").run_id == remote.store.open(name, "id").run_id
    assert fault.hits == 1


def test_a_server_that_is_down_is_asked_once_and_named_without_its_password(
    remote, name, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", remote.front.url.replace("//", "//me:secret@"))
    fault = remote.front.fail(503, pattern="get-by-name")
    with pytest.raises(Outage, match=f"MLflow at {remote.front.url}") as refused:
        default_store().open(name, name)
    remote.front.down()
    with pytest.raises(Outage, match="cannot search for runs") as down:
        default_store().search()

    assert fault.hits == 1
    assert "secret" not in f"{refused.value} {down.value} {default_store()}"


@pytest.mark.xdist_group("servers")
def test_a_folder_that_the_server_has_not_mounted_is_no_empty_run(use, cluster, name):
    store = use("direct")
    MlflowClient().create_experiment(name, f"mlflow-artifacts:/{name}")
    run, _ = trained(store, name)
    shard = read_history(run).live[-1].shard_paths[0]
    (cluster.served / name).rename(cluster.served / "elsewhere")

    assert run.files.list("checkpoints") == []
    with pytest.raises(Outage):
        run.files.get(shard)
    with pytest.raises(Damaged, match="is its artifact folder mounted"):
        resume(run)

    (cluster.served / "elsewhere").rename(cluster.served / name)
    assert resume(run) == 2


@pytest.mark.parametrize("kind", ["folder", "sqlite"])
def test_a_local_folder_that_is_not_mounted_is_an_outage_and_is_not_made_anew(use, kind, tmp_path):
    store = use(kind)
    run, _ = trained(store, "name")
    files = run.files
    files.root.rename(tmp_path / "elsewhere")

    calls = [lambda: files.put("a/b", b""), lambda: files.get("a"), lambda: files.delete("a")]
    for call in [*calls, lambda: resume(store.open("name", "name"))]:
        with pytest.raises(Outage, match=f"{files.root} is missing; is it mounted"):
            call()

    assert not files.root.exists()
    (tmp_path / "elsewhere").rename(files.root)
    assert resume(run) == 2


def test_a_folder_store_that_is_not_mounted_takes_no_record(use):
    store = use("folder")
    run = store.open("name", "id")
    shutil.rmtree(store.root)

    with pytest.raises(Outage, match="is it mounted"):
        run.record("claim.0001", "token")
    assert not store.root.exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO])
def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(use, monkeypatch, code):
    files = use("folder").open("name", "id").files
    files.put("a/file", b"old")

    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(Outage, match=f"cannot write .*a/file: {os.strerror(code)}"):
        files.put("a/file", b"new")

    assert (files.list("a"), files.get("a/file")) == (["a/file"], b"old")


def test_a_local_store_syncs_a_checkpoint_before_it_deletes_another(use, monkeypatch):
    run, checkpointer = trained(use("folder"), "name")
    unsynced, deletions = set(), []
    fsync, replace, unlink = os.fsync, os.replace, os.unlink
    synced = set()

    def syncing(descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        unsynced.discard(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def replacing(source, target):
        assert source.stat().st_ino in synced
        unsynced.add(target.parent.stat().st_ino)
        replace(source, target)

    def unlinking(path):
        if "checkpoints" in path.parts and path.exists():
            deletions.append((path.suffix, len(unsynced)))
        unlink(path)

    with monkeypatch.context() as patch:
        for name, spy in {"fsync": syncing, "replace": replacing, "unlink": unlinking}.items():
            patch.setattr(os, name, spy)
        checkpointer.save(3)
        checkpointer.wait()

    assert deletions == [(".json", 0), (".safetensors", 0)]
    assert resume(run) == 3


def test_the_retry_is_waiting_until_its_last_thread_has_an_answer():
    outage_retry, failed, answered = OutageRetry(600), threading.Event(), threading.Event()
    outage_retry.on_wait = failed.set

    def slow():
        if not answered.is_set():
            raise Outage("no answer")

    def quick():
        outage_retry(failed.wait)
        waiting = outage_retry.waiting
        answered.set()
        return waiting

    assert in_threads(lambda call: call(), [quick, lambda: outage_retry(slow)], 2) == [True, None]
    assert not outage_retry.waiting


def test_the_retry_says_what_is_at_risk_and_when_the_store_is_back(caplog):
    caplog.set_level(logging.INFO, "trainrelay")
    outage_retry, answers = OutageRetry(600), [Outage("no answer"), Outage("no answer"), None]
    outage_retry.at_risk = lambda: "; 7 steps are at risk"

    def call():
        if error := answers.pop(0):
            raise error
        return outage_retry.waiting

    assert (outage_retry(call), outage_retry.waiting) == (True, False)
    assert re.fullmatch(
        r"no answer. Trying again for up to \d+ s; 7 steps are at risk\|the store answers again",
        "|".join(caplog.messages),
    )


def test_the_retry_ends_and_is_only_for_outages(use):
    run = with_retry(use("folder").open("name", "id"), OutageRetry(0.2))
    shutil.rmtree(without_retry(run).root)
    with pytest.raises(Outage, match="is it mounted"):
        run.files.list("checkpoints")

    errors = [Damaged("not asked again"), AssertionError()]

    def call():
        raise errors.pop(0)

    with pytest.raises(Damaged):
        OutageRetry(600)(call)


def test_a_file_that_is_deleted_as_soon_as_it_is_written_is_no_outage(tmp_path, monkeypatch):
    """An outage is retried, and a frozen attempt that woke would bring back what was pruned."""
    files, replace = LocalFiles(tmp_path), Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (replace(*paths), files.delete("a/file")))
    files.put("a/file", b"pruned at once")
    assert files.list("a") == []
