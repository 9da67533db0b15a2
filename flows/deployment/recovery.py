"""What becomes of a flow run that has crashed, as a pure function of its states so far."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

from prefect.client.schemas.objects import State
from prefect.states import Cancelled, Failed, Scheduled

RECOVERING = "Recovering"
"""The state in which a crashed run waits. Any other return from an ending is a retry."""
PROGRESS_LABEL = "trainrelay.crashes-before-progress"

_FIRST_DELAY, _LONGEST_DELAY = 5, 300


def crashes(states: Sequence[State[Any]]) -> int:
    return sum(state.is_crashed() for state in states)


def after_crash(states: Sequence[State[Any]], forgiven: int, retries: int) -> State[Any]:
    """Scheduled again, or else the run's ending.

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
