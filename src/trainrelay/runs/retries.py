"""Decides whether a failed task is tried again, and after how long."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, ParamSpec, TypeVar

from trainrelay import errors
from trainrelay.checkpoint.protocol import records
from trainrelay.recipe.load import Stage
from trainrelay.recipe.schema import TrainConfig
from trainrelay.runs.context import RunContext

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# Another try cannot mend these. An outage has already been waited for.
_FINAL = (
    errors.UsageError,
    errors.Superseded,
    errors.Interrupted,
    errors.Refused,
    errors.Damaged,
    errors.NewerFormat,
    errors.Outage,
)
_LONGEST_DELAY = 300


class FailedTry(NamedTuple):
    error: BaseException
    restored: int
    """The highest step that any try had restored by then."""


def retry_delay(failures: Sequence[FailedTry], retries: int) -> float | None:
    """Seconds to wait after the last of `failures`, or None to give up."""
    error, restored = failures[-1]
    fault = getattr(error, "fault", None)
    repeated = fault and any(getattr(each.error, "fault", None) == fault for each in failures[:-1])
    count = sum(each.restored == restored for each in failures)
    if _is_final(error) or repeated or count > retries:
        return None
    return 0 if count == 1 else min(2 ** (count - 2), _LONGEST_DELAY)


def _is_final(error: BaseException) -> bool:
    return isinstance(error, _FINAL) or not isinstance(error, Exception)


class RetryPolicy:
    """Counts the failures of one task. `restored` gives the highest step restored so far."""

    def __init__(self, retries: int, restored: Callable[[], int] = lambda: 0) -> None:
        self.retries, self.restored = retries, restored
        self.failures: list[FailedTry] = []

    @classmethod
    def for_task(cls, arguments: Sequence[Any]) -> "RetryPolicy":
        """The policy for one call of a task, whose first arguments say which recipe applies."""
        match arguments:
            case [RunContext() as context, Stage() as stage, *_]:
                return cls(stage.recipe.train.retries, partial(_highest_restored_step, context))
            case [(RunContext() as context) | object(context=RunContext() as context), *_]:
                return cls(context.recipe.train.retries)
        return cls(TrainConfig().retries)

    def wait_to_retry(self, error: BaseException) -> bool:
        """Count a failure. Returns False to give up, or True once it is time for another try."""
        if isinstance(error, errors.Preempted):
            log.info("%s; the next attempt goes on", error)
            return True
        self.failures.append(FailedTry(error, 0 if _is_final(error) else self.restored()))
        if (seconds := retry_delay(self.failures, self.retries)) is None:
            return False
        summary = str(error).partition("\n")[0] or type(error).__name__
        log.warning("%s; trying again%s", summary, f" in {seconds:g} s" if seconds else "")
        time.sleep(seconds)
        return True

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if not self.wait_to_retry(error):
                    raise


def _highest_restored_step(context: RunContext) -> int:
    points = records.resume_points(context.run.info().records).values()
    return max((point.step for point in points if point), default=0)
