from datetime import UTC, datetime

import pytest
from prefect import states

from trainrelay.flows.deployment.recovery import (
    RECOVERING,
    UNRESPONSIVE,
    state_after_crash,
    state_without_process,
)

START = [states.Scheduled(), states.Pending(), states.Running()]
CRASH = [states.Crashed(message="out of memory")]
AGAIN = [states.Scheduled(name=RECOVERING), states.Pending(), states.Running()]
RETRY = [states.Failed(), states.AwaitingRetry(), states.Pending(), states.Running()]
RESTART = [states.Scheduled(name="Interrupted"), states.Pending(), states.Running()]


def crashed(times):
    return START + (CRASH + AGAIN) * (times - 1) + CRASH


@pytest.mark.parametrize(
    ("history", "forgiven", "retries", "name"),
    [
        (crashed(1), 0, 0, "Failed"),
        (crashed(1), 0, 1, RECOVERING),
        (crashed(3), 0, 3, RECOVERING),
        (crashed(4), 0, 3, "Failed"),
        (crashed(9), 8, 1, RECOVERING),
        (crashed(9), 7, 1, "Failed"),
        (crashed(2) + RETRY + CRASH, 0, 1, RECOVERING),
        (crashed(2) + RETRY + CRASH + AGAIN + CRASH, 0, 1, "Failed"),
        (crashed(1) + AGAIN + RESTART + CRASH, 0, 1, "Failed"),
        ([*START, states.Cancelling(), *CRASH], 0, 3, "Cancelled"),
        ([*START, states.Cancelling(), states.Cancelled(), *RETRY[1:], *CRASH], 0, 3, RECOVERING),
    ],
)
def test_crashes_count_since_the_last_checkpoint_or_retry(history, forgiven, retries, name):
    assert state_after_crash(history, forgiven, retries).name == name


def test_giving_up_names_the_cap_and_the_cause():
    message = state_after_crash(crashed(3), 0, 2).message
    assert all(part in message for part in ("3 times", "train.retries is 2", "out of memory"))


def test_first_recovery_is_at_once_and_later_ones_back_off():
    times = [state_after_crash(crashed(n), 0, 99).state_details.scheduled_time for n in (1, 3, 50)]
    delays = [(time - datetime.now(UTC)).total_seconds() for time in times]
    assert delays[0] <= 0
    assert delays[0] < delays[1] < delays[2] <= 300


@pytest.mark.parametrize(
    ("state", "stopped", "name"),
    [
        (states.Running(), False, "Crashed"),
        (states.Pending(), False, "Crashed"),
        (states.Running(), True, "Interrupted"),
        (states.Cancelling(), True, "Cancelled"),
        (states.Cancelling(), False, "Cancelled"),
        (states.Suspended(), True, None),
        (states.Paused(name=UNRESPONSIVE), False, "Crashed"),
        (states.Completed(), False, None),
    ],
)
def test_run_without_a_process_gets_its_true_state(state, stopped, name):
    true = state_without_process(state, stopped, -9)
    assert (true and true.name) == name
