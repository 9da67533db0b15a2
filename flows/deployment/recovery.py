"""The next state of a flow run whose process has died, as pure functions of its states so far."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

from prefect.client.schemas.objects import FlowRun, State
from prefect.states import Cancelled, Crashed, Failed, Scheduled

RECOVERING = "Recovering"
"""The state in which a crashed run waits. Any other way back from a final state is a Retry."""
UNRESPONSIVE = "Unresponsive"
"""The state between Running and Crashed of a run whose heartbeats have stopped."""
PROGRESS_LABEL = "trainrelay.crashes-before-progress"

_FIRST_DELAY, _LONGEST_DELAY = 5, 300


def count_crashes(states: Sequence[State[Any]]) -> int:
    return sum(state.is_crashed() for state in states)


def forgiven_crashes(flow_run: FlowRun) -> int:
    count = (flow_run.labels or {}).get(PROGRESS_LABEL)
    return count if isinstance(count, int) else 0


def state_without_process(
    state: State[Any], stopped_with_serve: bool, exit_code: int | None
) -> State[Any] | None:
    """The true state of a run of `serve` whose process is gone, or None if `state` is true."""
    if state.is_cancelling():
        return Cancelled(message="It was cancelled. Retry resumes it from its last checkpoint.")
    if not (state.is_pending() or state.is_running() or state.name == UNRESPONSIVE):
        return None
    if stopped_with_serve:
        return Scheduled(name="Interrupted", message="It resumes when `trainrelay serve` is back.")
    if exit_code is None:
        return Crashed(message="Its process was lost, along with `trainrelay serve`.")
    if exit_code < 0:
        return Crashed(message=f"Its process was killed by signal {-exit_code}.")
    return Crashed(message=f"Its process ended early, with exit code {exit_code}.")


def state_after_crash(states: Sequence[State[Any]], forgiven: int, retries: int) -> State[Any]:
    """Scheduled again, or a final state if the run is not to be recovered.

    The first `forgiven` crashes were followed by a new checkpoint, and no longer count. Nor do
    those before a person pressed Retry.
    """
    total, cancelled, cause = 0, False, ""
    for before, state in pairwise(states):
        cancelled |= state.is_cancelling()
        if state.is_crashed():
            total, cause = total + 1, state.message or "no cause is known"
        elif state.is_scheduled() and before.is_final() and state.name != RECOVERING:
            forgiven, cancelled = max(forgiven, total), False
    count = total - forgiven
    if cancelled:
        return Cancelled(message="It crashed while it was being cancelled.")
    if count > retries:
        times = "once" if count == 1 else f"{count} times with no new checkpoint in between"
        message = f"It crashed {times}, and train.retries is {retries}. Retry resumes it."
        return Failed(message=f"{message} The last crash: {cause}")
    delay = 0 if count <= 1 else min(_FIRST_DELAY * 2 ** (count - 2), _LONGEST_DELAY)
    return Scheduled(
        scheduled_time=datetime.now(UTC) + timedelta(seconds=delay),
        name=RECOVERING,
        message=f"Recovery {count} of {retries}, after: {cause}",
    )
