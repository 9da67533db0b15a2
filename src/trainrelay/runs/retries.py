"""Whether to try again, and after how long."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainrelay import errors

log = logging.getLogger(__name__)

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


class Failure(NamedTuple):
    error: BaseException
    restored: int
    """The highest step that any try had restored by then."""


def retry_delay(failures: Sequence[Failure], retries: int) -> float | None:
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
    """The failures of one piece of work. `restored` gives the highest step restored so far."""

    def __init__(self, retries: int, restored: Callable[[], int] = int) -> None:
        self.retries, self.restored = retries, restored
        self.failures: list[Failure] = []

    def again(self, error: BaseException) -> bool:
        """Note a failure. If it is to be retried, say so, and return when it is time."""
        self.failures.append(Failure(error, 0 if _is_final(error) else self.restored()))
        if (seconds := retry_delay(self.failures, self.retries)) is None:
            return False
        summary = str(error).partition("\n")[0] or type(error).__name__
        log.warning("%s; trying again%s", summary, f" in {seconds:g} s" if seconds else "")
        time.sleep(seconds)
        return True
