"""The child's side: runs one job, and reports to the parent as it goes."""

import atexit
import copy
import faulthandler
import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from trainrelay.distributed.communicator import ONLY_RANK, RankInfo
from trainrelay.errors import CodeError, Killed, TrainrelayError, headline

T = TypeVar("T")

DUMP_STACKS = signal.SIGUSR1

_PACKAGE = str(Path(__file__).parents[1])
_EXIT_SECONDS = 10

rank: RankInfo = ONLY_RANK
"""This process's place among those that the launcher started for the job."""
step: int | None = None
"""The step that the job is working on, for the report of a failure."""

_last_heartbeat = 0.0
_parent: "Callable[[Message], None] | None" = None
_owner_pid = 0
_lock = threading.RLock()  # a finalizer or a signal handler may log while a message is being sent


class Message:
    """Whatever a child sends. The messages that other code may listen for are in `events.py`."""


class Heartbeat(Message):
    """The job is not hung."""


@dataclass(frozen=True)
class LogLine(Message):
    logger: str
    level: int
    text: str


@dataclass(frozen=True)
class JobResult(Message):
    value: Any


@dataclass(frozen=True)
class JobFailure(Message):
    error: TrainrelayError


class Exited(Message):
    """A rank's last message to its launcher, once it has run its exit handlers."""


def send(message: Message) -> bool:
    """Returns whether this process has a parent to send to."""
    # DataLoader workers inherit the channel, but two writers would garble it.
    if _parent is None or _owner_pid != os.getpid():
        return False
    try:
        with _lock:
            _parent(message)
    except OSError:  # the parent is gone
        os.killpg(0, signal.SIGKILL)
    return True


def is_supervised() -> bool:
    return _parent is not None


def heartbeat() -> None:
    """Tell the parent, if there is one, that the job is not hung."""
    global _last_heartbeat
    if (now := time.monotonic()) - _last_heartbeat > 0.1:
        _last_heartbeat = now
        send(Heartbeat())


def with_heartbeats(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        heartbeat()
        yield item


def main(parent: Connection) -> None:
    atexit._clear()  # those are the fork server's
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS, all_threads=True)
    # A file that is mended within a second of its last change would run from stale bytecode.
    sys.dont_write_bytecode = True
    warnings.showwarning = _show_warning
    connect(parent.send)
    environment, folder, sys.path[:], job = parent.recv()
    os.environ.clear()
    os.environ.update(environment)
    run_and_report(job, folder)
    run_exit_handlers()


def connect(parent: Callable[[Message], None]) -> None:
    """From now on, this process's heartbeats, events and log go to `parent`."""
    global _parent, _owner_pid, _lock
    _parent, _owner_pid, _lock = parent, os.getpid(), threading.RLock()
    logger = logging.getLogger("trainrelay")
    logger.handlers, logger.propagate = [_LogToParent()], False
    logger.setLevel(logging.DEBUG)


def run_and_report(job: bytes, folder: Path = Path()) -> None:
    """Run a pickled `Job` in `folder`, and send its result or its error."""
    outcome: JobResult | JobFailure
    try:
        os.chdir(folder)
        outcome = JobResult(pickle.loads(job).run())
    except BaseException as error:
        outcome = as_failure(error)
    send(outcome)


def run_exit_handlers() -> None:
    """Do what the end of a script would do, which includes closing the job's files."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_EXIT_SECONDS)
    atexit._run_exitfuncs()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()


class _LogToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        sent = send(LogLine(record.name, record.levelno, record.getMessage()))
        if not sent and record.levelno > logging.DEBUG:
            print(record.getMessage(), file=sys.stderr)


def _show_warning(
    message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    """Only a warning that points at the user's own code is one that they can act on."""
    level = logging.DEBUG if _is_library(filename) else logging.WARNING
    logging.getLogger(__name__).log(level, "%s:%d: %s", filename, lineno, message)


def _is_library(filename: str) -> bool:
    in_python = filename.startswith((_PACKAGE, str(Path(os.__file__).parent), "<"))
    return in_python or "site-packages" in filename


def as_failure(error: BaseException) -> JobFailure:
    """`error` in a form that the parent can unpickle without importing the user's code."""
    trace = traceback.TracebackException.from_exception(error)
    place = [(frame.filename, frame.lineno) for frame in trace.stack]
    if isinstance(error, TrainrelayError):
        # A copy, because its traceback would keep the job's objects from being closed.
        reported = copy.copy(error)
        # A launcher passes on what its ranks reported. A kill is no fault that repeats itself.
        reported.fault = error.fault or (None if isinstance(error, Killed) else str(error))
    else:
        own = [index for index, frame in enumerate(trace.stack) if not _is_library(frame.filename)]
        del trace.stack[: own[0] if own else 1]
        when = "" if step is None else f" in step {step}"
        text = "".join(trace.format()).rstrip()
        reported = CodeError(f"{headline(error, when)}\n{text}")
        reported.fault = type(error).__name__, step, place[-3:]
    return JobFailure(reported)
