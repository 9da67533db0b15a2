"""What the ranks tell their launcher, and the one ending that it makes of theirs."""

import logging
import time
from typing import Any

from trainrelay.errors import Interrupted, RankLost, TrainrelayError
from trainrelay.process import child

GONE = "gone"
"""A rank's last message, once it has run its exit handlers."""

# After one rank has failed, the others have this long to say what they know.
_GRACE_SECONDS = 8


class Reports:
    def __init__(self, count: int) -> None:
        self.count = count
        self.endings: dict[int, tuple[str, Any]] = {}
        self._gone: set[int] = set()
        self._failed_at: float | None = None
        self._warned: dict[str, int] = {}

    def take(self, rank: int, kind: str, content: Any) -> None:
        child.beat()
        if kind == "log":
            self._log(rank, content)
        elif kind == GONE:
            self._gone.add(rank)
        elif kind != "beat":
            self.endings.setdefault(rank, (kind, content))
            if kind == "error":
                self._failed_at = self._failed_at or time.monotonic()

    def lose(self, rank: int, error: TrainrelayError) -> None:
        """The rank has died, which matters only if it had not said how it ended."""
        self.take(rank, "error", error)
        self.take(rank, GONE, None)

    @property
    def are_in(self) -> bool:
        overdue = self._failed_at and time.monotonic() - self._failed_at > _GRACE_SECONDS
        return len(self._gone) == self.count or bool(overdue)

    def outcome(self, otherwise: TrainrelayError) -> Any:
        """The lead's result. Failing that, the first error that does not follow from another."""
        kind, content = self.endings.get(0, ("", None))
        if kind == "result":
            return content
        errors = [error for kind, error in self.endings.values() if kind == "error"]
        # An engine stops the survivors with SIGTERM, which they take for a request to stop.
        raise min(
            [*errors, otherwise] if len(errors) < self.count else errors,
            key=lambda error: isinstance(error, RankLost) * 2 + isinstance(error, Interrupted),
        )

    def _log(self, rank: int, fields: dict[str, Any]) -> None:
        """The lead speaks for all. Of the others, their output and warnings of their own count."""
        if fields["levelno"] >= logging.WARNING:
            if self._warned.setdefault(fields["msg"], rank) != rank:
                return
        elif rank and fields["name"] != "trainrelay.output":
            return
        child.send("log", fields)
