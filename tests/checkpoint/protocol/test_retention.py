import pytest

from trainrelay.checkpoint.format.manifest import CheckpointInfo
from trainrelay.checkpoint.protocol import policy, records
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.checkpoint.restore import read_weights
from trainrelay.errors import Superseded
from trainrelay.recipe.schema import CadenceConfig, KeepConfig, PeriodConfig
from trainrelay.runs.cleanup import free_checkpoints
from trainrelay.store.local_files import LocalFiles


class Crash(Exception):
    pass


@pytest.mark.parametrize(
    ("keep", "scores", "kept"),
    [
        ({}, [None] * 5, [4, 5]),
        ({}, [1, 9, 2, 3, 4], [2, 4, 5]),
        ({}, [1, 9, 9, 3, 4], [2, 4, 5]),
        ({"last": 1}, [1, 2, 3], [3]),
        ({"last": 1, "best": 3}, [1, 9, 7, 2, 8, 0], [2, 3, 5, 6]),
        ({"last": 1, "every": 3}, [None] * 7, [3, 6, 7]),
        # Step 4 names step 1 as the best, which a fall-back to it must find.
        ({}, [5, 1, 1, 1, 9], [1, 4, 5]),
        ({"last": 1, "best": 0}, [5, 1, 1], [1, 3]),
        ({"last": 1, "needed": lambda _: {2}}, [None] * 4, [2, 4]),
    ],
)
def test_what_is_kept(start, keep, scores, kept):
    training = start(**keep)

    training.save_all(scores)

    assert (training.steps, training.strays) == (kept, [])


def test_retention_goes_on_across_attempts(start, run):
    start().save_all([9, 1, 1])
    start().save_all([2], first=4)
    training = start()
    training.save_all([3, 3], first=5)

    assert (training.steps, training.strays) == ([1, 5, 6], [])
    folders = sorted(each.name for each in run.files.local("checkpoints").iterdir())
    assert folders == ["attempt-0001", "attempt-0003"]


def test_only_the_last_stage_and_the_last_monitor_are_ranked():
    low, high = {"metric": "m", "mode": "min"}, {"metric": "m", "mode": "max"}
    rows = [(0, low, 0), (1, high, 9), (1, low, 3), (1, low, None), (1, low, 2), (1, low, 2)]
    standings = [
        CheckpointInfo(n, stage, {"m": v}, how, None) for n, (stage, how, v) in enumerate(rows)
    ]

    assert [each.step for each in policy.ranked(standings)] == [4, 5, 2]
    assert [each.step for each in policy.kept(standings, KeepConfig(last=1))] == [4, 5]


def test_a_period_ends_by_steps_or_by_epochs():
    period = PeriodConfig(steps=10, epochs=2)
    moments = [(10, None), (7, 1), (14, 2), (15, None)]

    assert [policy.period_ends(period, *each) for each in moments] == [True, False, True, False]


def test_time_is_up_by_seconds_or_once_a_save_is_cheap_enough():
    cadence = CadenceConfig(seconds=60, overhead=0.02)
    moments = [(49, 1), (50, 1), (59, 9), (60, 9)]

    assert [policy.time_is_up(cadence, *each) for each in moments] == [False, True, False, True]


@pytest.mark.parametrize("calls", range(4))
def test_a_crash_at_any_call_of_a_save_leaves_nothing_behind(start, run, monkeypatch, calls):
    """The calls put a shard and a manifest, and delete a manifest and a shard."""
    first, allowed = start(), iter(range(calls))
    first.save_all([None, None])

    def failing(method):
        def call(*arguments):
            if next(allowed, None) is None:
                raise Crash
            method(*arguments)

        return call

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(LocalFiles, "put", failing(LocalFiles.put))
        patch.setattr(LocalFiles, "delete", failing(LocalFiles.delete))
        first.save(3)
    run.files.local("checkpoints/attempt-0001/.0123.partial").write_bytes(b"half a shard")
    assert not any(each["damage"] for each in verify_checkpoints(run))

    second = start()
    second.save(4)

    assert (second.steps, second.strays) == ([2 if calls < 2 else 3, 4], [])


def test_finishing_sweeps_what_an_older_attempt_wrote_late_and_no_file_of_the_users(start, run):
    older = start()
    older.save(1)
    newer = start()
    newer.save(2)
    with pytest.raises(Superseded, match="attempt 2 has taken over this run, so attempt 1 stops"):
        older.save(2, 99)
    run.files.put("checkpoints/notes.txt", b"")
    assert len(newer.strays) == 3

    assert newer.attempt.finish() == (2, 2)

    assert (newer.steps, newer.strays) == ([1, 2], ["checkpoints/notes.txt"])


def test_the_best_that_replaced_a_damaged_one_is_kept_as_the_stages_best(start, run, harm):
    awaited = {2}
    first = start(needed=lambda _: awaited)
    saved = first.save_all([9, 8, 1, 1])
    harm(saved[0].shard_paths[0])
    awaited.clear()
    assert records.record_result(run, 0, first.attempt.finish()) == (4, 2)

    second = start()
    second.save(5, 1, stage=1)
    second.save(6, 1, stage=1)
    assert second.steps == [1, 2, 5, 6]


def test_the_optimizers_state_is_dropped_once_the_run_has_finished(project):
    context = project.train("checkpoint.drop_optimizer=true")
    run = context.run
    before = read_history(run)

    free_checkpoints(context)
    free_checkpoints(context)

    after = read_history(run)
    dropped = {s.path(c.attempt) for c in before.live for s in c.shards if s.group == "optimizer"}
    assert dropped
    assert (after.live, set(before.files) - set(after.files)) == (before.live, dropped)
    assert not any(each["damage"] for each in verify_checkpoints(run))
    assert "head.1.weight" in read_weights(run.files, after.choose("best"))


def test_what_is_kept_for_good_does_not_weigh_on_later_saves(start):
    training = start(every=2, best=2)
    training.save_all([1, 0, 2, 0, 0, 9, 0, 8, *[0] * 31])

    assert training.steps == [1, 2, 3, *range(4, 39, 2), 39]
    assert [each.step for each in training.attempt.candidates] == [6, 8, 38, 39]
    assert training.strays == []
