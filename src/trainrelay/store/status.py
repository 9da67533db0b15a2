"""How a run ended, and the one function that records it."""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypedDict

import psutil

from trainrelay.errors import Outage, Superseded, TrainrelayError, headline
from trainrelay.secrets import without_credentials
from trainrelay.store.base import Run, RunInfo
from trainrelay.store.outage_retry import OutageRetry, with_retry

_STATUS, _ERROR, _PROCESS = "trainrelay.status", "trainrelay.error", "trainrelay.process"
_RETRY_SECONDS_AFTER_FAILURE = 3


class ErrorJson(TypedDict):
    kind: str
    message: str


class RunOutcome(NamedTuple):
    status: str
    """finished, failed, refused or interrupted. A run that has not ended reads as running."""
    error: ErrorJson | None = None

    @classmethod
    def of(cls, error: BaseException | None) -> "RunOutcome":
        """The outcome of work that raised `error`, or that raised nothing."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return cls("finished")
        if isinstance(error, TrainrelayError):
            return cls.because(error.status, error.kind, str(error))
        if isinstance(error, Exception | SystemExit):
            return cls.because("failed", "exception", headline(error))
        return cls.because("interrupted", "interrupted", "stopped by a signal")

    @classmethod
    def because(cls, status: str, kind: str, message: str) -> "RunOutcome":
        return cls(status, {"kind": kind, "message": without_credentials(message)})


def mark_running(run: Run) -> None:
    record_outcome(run, RunOutcome("running"))


def record_outcome(run: Run, outcome: RunOutcome) -> None:
    """Store how a run ended, whether its own process saw that or Prefect did."""
    status, error = outcome
    stored = json.dumps(error and {**error, "message": _shorten(error["message"])})
    process = json.dumps([*_this_machine(), os.getpid()])
    run.set_tags({_STATUS: status, _ERROR: stored, _PROCESS: process})
    run.set_status(status)


def record_own_outcome(
    run: Run, error: BaseException | None, check_newest: Callable[[Run], None]
) -> None:
    """Record how this process's work ended, unless a later attempt has taken the run over."""
    if error is not None:
        seconds = 0 if isinstance(error, Outage) else _RETRY_SECONDS_AFTER_FAILURE
        run = with_retry(run, OutageRetry(seconds))
    with suppress(*((Outage, Superseded) if error is not None else ())):
        check_newest(run)
        record_outcome(run, RunOutcome.of(error))


def read_status(info: RunInfo) -> RunOutcome:
    status = info.tags.get(_STATUS, "running")
    *machine, pid = json.loads(info.tags.get(_PROCESS, "[null]"))
    if status == "running" and machine == _this_machine() and not psutil.pid_exists(pid):
        return RunOutcome.because("interrupted", "killed", f"its process {pid} is gone")
    return RunOutcome(status, json.loads(info.tags.get(_ERROR, "null")))


def _this_machine() -> list[str]:
    """Containers may share a host's name, but not its process ids."""
    with suppress(OSError):
        return [socket.gethostname(), os.readlink("/proc/self/ns/pid")]  # noqa: PTH115
    return [socket.gethostname(), ""]


def _shorten(message: str) -> str:
    """A tag holds 5,000 characters, and JSON may spend twelve on one."""
    half, short = len(message), message
    while len(json.dumps(short)) > 4500:
        half //= 2
        short = f"{message[:half]}\n[...]\n{message[-half:]}"
    return short
