"""Combines the messages of a job's ranks, so that the flow hears from one process."""

import logging
import signal
import time
from typing import Any

from trainrelay.errors import Interrupted, RankLost, TrainrelayError
from trainrelay.process import child, events
from trainrelay.process.child import Exited, JobFailure, JobResult, LogLine, Message
from trainrelay.process.supervise import output_log

POLL_SECONDS = 0.1

# After one rank has failed, the others have this long to report their own errors.
_GRACE_SECONDS = 8

RankMessage = tuple[int, Message]


class RankReports:
    def __init__(self, world_size: int, launcher_error: TrainrelayError) -> None:
        self.world_size = world_size
        self.launcher_error = launcher_error
        """What the launcher knows of ranks that ended without a report."""
        self._outcomes: dict[int, JobResult | JobFailure] = {}
        self._exited: set[int] = set()
        self._failed_at: float | None = None
        self._first_to_warn: dict[str, int] = {}

    def add(self, rank: int, message: Message) -> None:
        child.heartbeat()
        match message:
            case LogLine() if self._is_worth_logging(rank, message):
                child.send(message)
            case events.Event() if rank == 0:
                events.emit(message)
            case Exited():
                self._exited.add(rank)
            case JobResult() | JobFailure():
                self._outcomes.setdefault(rank, message)
                if isinstance(message, JobFailure):
                    self._failed_at = self._failed_at or time.monotonic()

    @property
    def complete(self) -> bool:
        overdue = self._failed_at and time.monotonic() - self._failed_at > _GRACE_SECONDS
        return len(self._exited) == self.world_size or bool(overdue)

    def result(self) -> Any:
        """Return rank 0's result, or else raise the first error that another did not cause."""
        if isinstance(outcome := self._outcomes.get(0), JobResult):
            return outcome.value
        errors = [each.error for each in self._outcomes.values() if isinstance(each, JobFailure)]
        # A launcher stops the survivors with SIGTERM, which they take for a request to stop.
        raise min(
            [*errors, self.launcher_error] if len(errors) < self.world_size else errors,
            key=lambda error: isinstance(error, RankLost) * 2 + isinstance(error, Interrupted),
        )

    def _is_worth_logging(self, rank: int, line: LogLine) -> bool:
        """Of the other ranks, only printed output and warnings that are new are logged."""
        if line.level >= logging.WARNING:
            return self._first_to_warn.setdefault(line.text, rank) == rank
        return rank == 0 or line.logger == output_log.name


def catch_stop_signals() -> list[int]:
    """From now on SIGINT and SIGTERM only add to this list, so that the ranks can save first."""
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    return received
