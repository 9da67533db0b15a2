"""How a run stands, as its tags say."""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from trainrelay.errors import Outage, Superseded, TrainrelayError, headline
from trainrelay.secrets import without_credentials
from trainrelay.store.interface import Run, RunInfo
from trainrelay.store.outage_retry import OutageRetry, with_retry

_STATUS, _ERROR, _PROCESS = "trainrelay.status", "trainrelay.error", "trainrelay.process"
_LAST_WORD_SECONDS = 3


def outcome(error: BaseException | None) -> tuple[str, dict[str, str] | None]:
    """The status and the JSON error of something that ended with `error`."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished", None
    if isinstance(error, TrainrelayError):
        return error.status, {"kind": error.kind, "message": without_credentials(str(error))}
    if isinstance(error, Exception | SystemExit):
        return "failed", {"kind": "exception", "message": without_credentials(headline(error))}
    return "interrupted", {"kind": "interrupted", "message": "stopped by a signal"}


def set_status(run: Run, status: str, error: dict[str, str] | None = None) -> None:
    stored = json.dumps(error and error | {"message": _shortened(error["message"])})
    process = json.dumps([socket.gethostname(), _pid_space(), os.getpid()])
    run.set_tags({_STATUS: status, _ERROR: stored, _PROCESS: process})
    run.set_status(status)


def conclude(run: Run, error: BaseException | None, check_newest: Callable[[Run], None]) -> None:
    """Write how the run ended, unless a later attempt has it. After a failure, try only briefly."""
    if error is not None:
        run = with_retry(run, OutageRetry(0 if isinstance(error, Outage) else _LAST_WORD_SECONDS))
    with suppress(*((Outage, Superseded) if error is not None else ())):
        check_newest(run)
        set_status(run, *outcome(error))


def read_status(info: RunInfo) -> tuple[str, Any]:
    status, error = info.tags.get(_STATUS, "running"), json.loads(info.tags.get(_ERROR, "null"))
    *machine, pid = json.loads(info.tags.get(_PROCESS, "[null]"))
    here = machine == [socket.gethostname(), _pid_space()]
    if status == "running" and here and not psutil.pid_exists(pid):
        return "interrupted", {"kind": "killed", "message": f"its process {pid} is gone"}
    return status, error


def _pid_space() -> str:
    """Containers may share a host's name, but not its process ids."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")  # noqa: PTH115
    return ""


def _shortened(message: str) -> str:
    """A tag holds 5,000 characters, and JSON may spend twelve on one."""
    half = len(message)
    short = message
    while len(json.dumps(short)) > 4500:
        half //= 2
        short = f"{message[:half]}\n[...]\n{message[-half:]}"
    return short
