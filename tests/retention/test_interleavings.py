"""`prune` is stopped before each of its writes to the store: for good, or while another acts."""

import itertools
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

from trainrelay.artifact.versions import find_damage
from trainrelay.checkpoint.protocol import freeing
from trainrelay.checkpoint.protocol.history import verify_checkpoints
from trainrelay.errors import UsageError
from trainrelay.registry.decision import Decision
from trainrelay.runs import freed
from trainrelay.runs.versions_in_use import keep_from_prune
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.status import mark_running

WRITES = {
    MlflowClient: "log_param log_batch delete_tag delete_model_version set_model_version_tag "
    "delete_model_version_tag set_registered_model_alias",
    LocalFiles: "put delete",
}
READS = {MlflowClient: "search_model_versions"}


class Killed(BaseException):
    pass


def before_calls(monkeypatch, action, *kinds):
    def wrapped(real):
        def call(*args, **kwargs):
            action()
            return real(*args, **kwargs)

        return call

    for owner, names in (item for kind in kinds for item in kind.items()):
        for name in names.split():
            monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))


class Actor(threading.Thread):
    """Makes `calls` calls to the store, and then waits until it is told to finish."""

    def __init__(self, work, calls):
        super().__init__(daemon=True)
        self.work, self.calls, self.error, self.waited = work, calls, None, False
        self.idle, self.go = threading.Event(), threading.Event()
        self.start()
        self.idle.wait()

    def run(self):
        try:
            self.work()
        except BaseException as error:
            self.error = error
        self.idle.set()

    @staticmethod
    def count_call():
        if isinstance(self := threading.current_thread(), Actor):
            self.calls -= 1
            if self.calls == -1:
                self.waited = True
                self.idle.set()
                self.go.wait()

    def finish(self):
        self.go.set()
        self.join()
        if self.error:
            raise self.error


def test_a_kill_at_any_point_loses_nothing_and_the_next_prune_finishes(
    shelf, snapshot, monkeypatch
):
    shelf.night(False), shelf.night()
    restore, calls_left = snapshot(), [-1]
    shelf.prune(1, 1)
    expected = shelf.files()

    def count_down():
        calls_left[0] -= 1
        if calls_left[0] == -1:
            raise Killed

    before_calls(monkeypatch, count_down, WRITES)
    for point in itertools.count():
        restore()
        calls_left[0] = point
        with suppress(Killed):
            shelf.prune(1, 1)
            break
        shelf.check_whole()
        assert expected.items() <= shelf.files().items()
        assert not shelf.prune(1, 1).problems
        assert (shelf.files(), shelf.versions()) == (expected, [2])
        assert shelf.runs[1].info().tags.keys() & {"trainrelay.freed", "trainrelay.pruning"} == {
            "trainrelay.freed"
        }
    assert point > 18


def has_version(shelf):
    return shelf.model.has(1) and find_damage(shelf.model, 1) is None


def has_checkpoint(shelf):
    return verify_checkpoints(shelf.runs[1]) == [{"step": 1, "damage": []}]


def promote(shelf):
    shelf.decide(1, Decision(True, "by force"))
    return lambda: shelf.model.aliased("champion") == 1 and has_version(shelf)


def ask_for_approval(shelf):
    shelf.decide(1, Decision(False, "it waits", {"approval": "awaited"}))
    return lambda: has_version(shelf)


def resume(shelf):
    stage = SimpleNamespace(recipe=SimpleNamespace(warm_start=None))
    mark_running(run := shelf.runs[1])
    if not freed.keep_from_prune(SimpleNamespace(run=run, loaded=SimpleNamespace(stages=[stage]))):
        raise freeing.Freed
    return lambda: has_checkpoint(shelf)


def start_from_run(shelf):
    shelf.live.set_tags({"warm_start.sha256": "ab", "warm_start.run_id": shelf.runs[1].run_id})
    if freeing.RUN in freeing.veto(shelf.runs[1], freeing.RUN):
        raise freeing.Freed
    return lambda: has_checkpoint(shelf)


def start_from_version(shelf):
    pinned = {"sha256": "ab", "model": shelf.name, "version": "1"}
    shelf.live.set_tags({f"warm_start.{key}": value for key, value in pinned.items()})
    keep_from_prune(shelf.model, 1)
    return lambda: has_version(shelf)


def copy(shelf):
    source = f"models:/{shelf.name}/1"
    shelf.model.version(1)
    with shelf.store.connection.to("copy") as client:
        client.create_registered_model("copied")
        client.create_model_version("copied", source, None, shelf.model.tags(1))
    return lambda: find_damage(RegisteredModel(shelf.store.connection, "copied"), 1) is None


def prune_too(shelf):
    assert not shelf.prune(1, 1).problems
    return lambda: {number for number, _ in shelf.files()} == {2}


USES = [promote, ask_for_approval, resume, start_from_run, start_from_version, copy, prune_too]


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
def test_a_use_at_any_point_is_either_refused_or_safe(shelf, snapshot, monkeypatch, use):
    """The use comes whole at each point of `prune`, and `prune` whole at each point of the use."""
    shelf.night(False), shelf.night()
    shelf.live = shelf.store.open("another recipe", "live")
    mark_running(shelf.live)
    restore, outcomes = snapshot(), set()
    before_calls(monkeypatch, Actor.count_call, WRITES, READS)

    def interleave(prune_calls, use_calls):
        restore()
        checks, results = [], []
        pruner = Actor(lambda: results.append(shelf.prune(1, 1)), prune_calls)
        is_over = not shelf.model.has(1) and freeing.is_freed(shelf.runs[1].info().records)
        user = Actor(lambda: checks.append(use(shelf)), use_calls)
        pruner.finish()
        with suppress(UsageError):
            user.finish()
        assert not results[0].problems and all(check() for check in checks)
        assert checks or shelf.model.aliased("champion") == 2
        assert find_damage(shelf.model, 2) is None
        outcomes.add(bool(checks))
        return is_over, user.waited

    next(point for point in itertools.count() if interleave(point, 10**6)[0])
    assert outcomes == ({True} if use is prune_too else {True, False})
    for point in range(1, 6):
        if not interleave(0, point)[1]:
            break


@pytest.mark.slow
def test_rollbacks_at_any_point_find_their_targets(shelf, snapshot, monkeypatch):
    for _ in range(5):
        shelf.night()
    restore = snapshot()
    before_calls(monkeypatch, Actor.count_call, WRITES)
    for point in (0, 3, 5, 6, 7):
        restore()
        pruner = Actor(lambda: shelf.prune(versions=0), point)
        assert [shelf.alias.roll_back().to for _ in range(3)] == [4, 3, 2]
        with suppress(UsageError):  # the fourth target may be gone
            shelf.alias.roll_back()
        pruner.finish()
        assert find_damage(shelf.model, shelf.model.aliased("champion")) is None
