"""The child's side: runs one job, and reports to the parent as it goes."""

import atexit
import copy
import faulthandler
import gc
import logging
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol, TypeVar

from trainrelay.errors import CodeError, Killed, TrainrelayError, headline

T = TypeVar("T")

DUMP_STACKS = signal.SIGUSR1

_PACKAGE = str(Path(__file__).parents[1])
_EXTRAS = ("progress", "saved")
_TIDY_SECONDS = 10


class Channel(Protocol):
    def send(self, message: tuple[str, Any], /) -> None: ...


step: int | None = None
"""The step that the job is working on, for the report of a failure."""

_channel: tuple[int, Channel] | None = None
_lock = threading.RLock()  # a finalizer or a signal handler may log while a message is being sent
_last_beat = 0.0


def is_supervised() -> bool:
    return _channel is not None


def beat() -> None:
    """Tell the parent, if there is one, that the job is not hung."""
    global _last_beat
    if (now := time.monotonic()) - _last_beat > 0.1:
        _last_beat = now
        send("beat", None)


def beating(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        beat()
        yield item


def main(channel: Connection) -> None:
    def work() -> Any:
        environment, folder, sys.path[:], job, arguments = channel.recv()
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        return pkgutil.resolve_name(job)(*pickle.loads(arguments))

    atexit._clear()  # those are the nursery's
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS, all_threads=True)
    # A file that is mended within a second of its last change would run from stale bytecode.
    sys.dont_write_bytecode = True
    warnings.showwarning = _show_warning
    connect(channel)
    perform(work)
    tidy()


def connect(channel: Channel) -> None:
    """From now on, this process's beats and log go to `channel`."""
    global _channel, _lock
    _channel, _lock = (os.getpid(), channel), threading.RLock()
    logger = logging.getLogger("trainrelay")
    logger.handlers, logger.propagate = [_ToParent()], False
    logger.setLevel(logging.DEBUG)


def perform(work: Callable[[], Any]) -> None:
    """Do `work`, and report its result or its error."""
    try:
        ending = "result", work()
    except BaseException as error:
        ending = "error", _reported(error)
    send(*ending)


def tidy() -> None:
    """What the end of a script would do: close the job's files and run its exit handlers."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_TIDY_SECONDS)
    atexit._run_exitfuncs()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()


def send(kind: str, content: Any) -> bool:
    # Loader workers inherit the channel, but two writers would garble it.
    if _channel is None or _channel[0] != os.getpid():
        return False
    try:
        with _lock:
            _channel[1].send((kind, content))
    except OSError:  # the parent is gone
        os.killpg(0, signal.SIGKILL)
    return True


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        fields = {"name": record.name, "levelno": record.levelno, "levelname": record.levelname}
        fields |= {key: getattr(record, key) for key in _EXTRAS if hasattr(record, key)}
        sent = send("log", fields | {"msg": record.getMessage()})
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


def _reported(error: BaseException) -> TrainrelayError:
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
    return reported
