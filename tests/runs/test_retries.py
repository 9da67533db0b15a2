import signal
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainrelay import errors
from trainrelay.recipe.load import load
from trainrelay.registry.request import RunPromotion, VersionPromotion
from trainrelay.runs import retries
from trainrelay.runs.context import RunContext
from trainrelay.runs.retries import FailedTry, RetryPolicy, retry_delay

KILLED = errors.Killed("killed")


def bug(step):
    error = errors.CodeError("ValueError\nTraceback")
    error.fault = "ValueError", step
    return error


def delays(failures, allowed):
    return [retry_delay(failures[: end + 1], allowed) for end in range(len(failures))]


def test_first_retry_is_at_once_and_later_ones_back_off():
    assert delays([FailedTry(KILLED, 0)] * 5, 4) == [0, 1, 2, 4, None]


def test_backoff_has_a_ceiling():
    assert retry_delay([FailedTry(KILLED, 0)] * 2000, 5000) == 300


def test_no_retries_means_none():
    assert retry_delay([FailedTry(KILLED, 0)], 0) is None


def test_restoring_a_higher_step_resets_the_count():
    failures = [FailedTry(KILLED, step) for step in (0, 0, 10, 10, 20, 20, 20)]
    assert delays(failures, 2) == [0, 1, 0, 1, 0, 1, None]


def test_same_exception_at_the_same_step_is_tried_only_twice():
    assert delays([FailedTry(bug(12), 0), FailedTry(bug(12), 10)], 9) == [0, None]
    assert (
        delays([FailedTry(bug(12), 0), FailedTry(KILLED, 10), FailedTry(bug(12), 10)], 9)[-1]
        is None
    )


def test_same_exception_at_another_step_is_retried():
    assert delays([FailedTry(bug(step), 0) for step in (3, 4, 5)], 9) == [0, 1, 2]


@pytest.mark.parametrize(
    "error",
    [
        errors.RecipeError(),
        errors.Superseded(),
        errors.Interrupted(signal.SIGTERM),
        errors.Refused(),
        errors.Damaged(),
        errors.NewerFormat(),
        errors.Outage(),
        KeyboardInterrupt(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_what_another_try_cannot_mend_is_not_retried_and_asks_no_store(error):
    assert not RetryPolicy(9, lambda: pytest.fail("the store may be out")).wait_to_retry(error)


@pytest.mark.parametrize("error", [errors.Hung(), errors.Diverged(), errors.DataError(), OSError()])
def test_everything_else_is_retried(error):
    assert retry_delay([FailedTry(error, 0)], 1) == 0


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 3), min_size=30, max_size=30).map(sorted), st.integers(0, 5))
def test_kills_end_unless_there_is_progress(restored, allowed):
    tries = delays([FailedTry(KILLED, step) for step in restored], allowed).index(None) + 1
    assert allowed < tries <= len(set(restored[:tries])) * allowed + 1


def test_retry_is_announced_in_one_line_and_waited_for(monkeypatch, caplog):
    slept, policy = [], RetryPolicy(2)
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=slept.append))
    assert [policy.wait_to_retry(error) for error in (bug(1), KILLED, KILLED)] == [
        True,
        True,
        False,
    ]
    assert caplog.messages == ["ValueError; trying again", "killed; trying again in 1 s"]
    assert slept == [0, 1]


def test_task_takes_its_retries_from_its_stage_or_else_from_its_run(project):
    stages = "stages=[{train: {retries: 7}}, {train: {retries: 5}}]"
    context = RunContext(project.store.open("tiny", "one"), load(project.recipe, [stages]))
    calls = [
        (context, context.loaded.stages[0], print),
        (context,),
        (RunPromotion(context, 1),),
        (VersionPromotion("tiny", 1),),
    ]
    assert [RetryPolicy.for_task(arguments).retries for arguments in calls] == [7, 5, 5, 3]
