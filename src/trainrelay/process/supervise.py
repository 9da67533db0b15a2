"""The parent's side: watches a child process, and turns any exit into a result or an error."""

import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple, cast

import psutil

from trainrelay.errors import Hung, Interrupted, Killed
from trainrelay.process import child, events, fork_server
from trainrelay.process.child import JobFailure, JobResult, LogLine
from trainrelay.process.fork_server_main import kill_group
from trainrelay.process.job import Job, R

log = logging.getLogger(__name__)
output_log = logging.getLogger("trainrelay.output")

_POLL_SECONDS = 0.25
# Wrappers such as `timeout` and `uv run` deliver one request to stop as two signals.
_ECHO_SECONDS = 1
_DUMP_SECONDS = 3.0
_HINTS = {"SIGKILL": " (out of memory?)", "SIGBUS": " (out of shared memory?)"}
_stopping = threading.Event()


class _Signal(NamedTuple):
    number: int
    time: float


@contextmanager
def stopping_children() -> Iterator[None]:
    """Within it, the children of other threads are killed, and their calls raise `Interrupted`."""
    _stopping.set()
    try:
        yield
    finally:
        _stopping.clear()


@contextmanager
def _signals_held() -> Iterator[list[_Signal]]:
    received: list[_Signal] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda n, _: received.append(_Signal(n, time.monotonic())))
        for number in (signal.SIGINT, signal.SIGTERM)
        # None is a handler from outside Python, which could not be put back.
        if in_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0].number)


@dataclass
class Supervisor:
    """Runs one job in a child of the fork server.

    SIGINT and SIGTERM reach the child as SIGTERM, and a later one as SIGKILL. They take their
    usual effect here only once it has ended.
    """

    what: str
    """The name of the process in messages."""
    hang_timeout: float | None = None
    """It is killed after this many seconds without a heartbeat."""
    output_level: int = logging.INFO
    """The level at which what it prints is logged."""
    on_event: Callable[[events.Event], None] | None = None
    stop: threading.Event | None = None
    """Setting it sends the child SIGTERM."""

    def __post_init__(self) -> None:
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.outcome: JobResult | JobFailure | None = None
        self.hung = self.terminated = self.abandoned = False
        self.quiet_seconds, self.clock = 0.0, time.monotonic()
        self.unfinished_line = b""

    def run(self, job: Job[R], preload: str) -> R:
        """The fork server imports the module `preload` first, and keeps it for later children."""
        # As plain text, or the entry that carries this process's code would bring it along.
        path = list(map(str, sys.path))
        self.request = os.environ | fork_server.ENVIRONMENT, Path.cwd(), path, pickle.dumps(job)
        with _signals_held() as self.signals, ExitStack() as stack:
            ours, theirs = zip(Pipe(), Pipe(duplex=False), Pipe(), strict=True)
            self.channel, self.output, self.lifeline = map(stack.enter_context, ours)
            with ExitStack() as sent:
                fork_server.fork(preload, [sent.enter_context(end).fileno() for end in theirs])
            self._wait()
            match self.outcome:
                # The signal is what gets reported, and that would hide a last save that failed.
                case JobFailure(error) if self.signals and not isinstance(error, Interrupted):
                    log.warning("%s failed as it stopped: %s", self.what, error)
        if self.signals or self.abandoned:
            raise Interrupted(self.signals[0].number if self.signals else signal.SIGTERM)
        if isinstance(self.outcome, JobResult):
            return cast(R, self.outcome.value)
        if self.hung:
            raise Hung(f"{self.what} made no progress for {self.hang_timeout:g} s, and was killed")
        if self.outcome:
            raise self.outcome.error
        if self.exit_code in (-signal.SIGINT, -signal.SIGTERM):
            raise Interrupted(-self.exit_code)
        raise Killed(f"{self.what} {describe_exit(self.exit_code)}")

    def _wait(self) -> None:
        readers: dict[Any, Callable[[], None]] = {
            self.output: self._read_output,
            self.channel: self._read_channel,
            self.lifeline: self._read_lifeline,
        }
        while True:
            # Once the keeper has gone, only what is already waiting is read: a daemon that the
            # user's code started may hold the pipes open for ever.
            is_running = self.lifeline in readers and self.exit_code is None
            ready = wait(list(readers), _POLL_SECONDS if is_running else 0)
            if not (ready or is_running):
                break
            for source in [each for each in readers if each in ready]:
                try:
                    readers[source]()
                except (EOFError, OSError):
                    del readers[source]
                    if source is self.lifeline and self.pid and self.exit_code is None:
                        kill_group(self.pid)
            self.abandoned |= _stopping.is_set()
            if (self.signals or self.abandoned) and self.pid is None:
                return
            self._pass_signals_on()
            self._kill_if_hung()
        self._log_output(self.unfinished_line)

    def _read_lifeline(self) -> None:
        if self.pid is None:
            self.pid, self.quiet_seconds = self.lifeline.recv(), 0
            self.clock = time.monotonic()
            with suppress(OSError):
                self.channel.send(self.request)
        else:
            self.exit_code = self.lifeline.recv()

    def _read_channel(self) -> None:
        message = self.channel.recv()
        self.quiet_seconds = 0
        child.heartbeat()  # this process may be supervised too
        match message:
            case LogLine(output_log.name, logging.INFO, text):  # what a launcher's ranks printed
                output_log.log(self.output_level, "%s", text)
            case LogLine(name, level, text):
                logging.getLogger(name).log(level, "%s", text)
            case events.Event():
                events.emit(message)
                if self.on_event:
                    self.on_event(message)
            case JobResult() | JobFailure():
                self.outcome = message

    def _read_output(self) -> None:
        if not (data := os.read(self.output.fileno(), 1 << 16)):
            raise EOFError
        *lines, rest = (self.unfinished_line + data).split(b"\n")
        for line in lines:
            self._log_output(line)
        self.unfinished_line = rest[-(1 << 16) :]

    def _log_output(self, line: bytes) -> None:
        # A progress bar redraws its line; only the last drawing is worth a line of a log.
        if text := line.rstrip().rpartition(b"\r")[2].decode(errors="replace"):
            output_log.log(logging.WARNING if self.hung else self.output_level, "%s", text)

    def _pass_signals_on(self) -> None:
        is_asked = self.signals or (self.stop and self.stop.is_set())
        if is_asked and self.pid and not self.terminated:
            self.terminated = True
            self._signal(signal.SIGTERM)
            if self.signals:
                log.info("stopping; to stop at once, send the signal again")
        insisted = self.signals and self.signals[-1].time - self.signals[0].time > _ECHO_SECONDS
        if insisted or self.abandoned:
            self._signal(signal.SIGKILL)

    def _kill_if_hung(self) -> None:
        if self.pid is None or self.hang_timeout is None or self.hung:
            return
        # Time for which this process was itself frozen or asleep is not held against the child.
        before, self.clock = self.clock, time.monotonic()
        self.quiet_seconds += min(self.clock - before, 2 * _POLL_SECONDS)
        if self.quiet_seconds > self.hang_timeout and not self.outcome and self.exit_code is None:
            self.hung = True
            log.warning("no progress for %g s", self.hang_timeout)
            with suppress(psutil.Error):
                stuck = psutil.Process(self.pid)
                for process in (stuck, *stuck.children(recursive=True)):
                    self._log_stacks(process, stuck)
            self._signal(signal.SIGKILL)

    def _log_stacks(self, process: psutil.Process, stuck: psutil.Process) -> None:
        with suppress(psutil.Error, EOFError):
            # Only its forks, such as ranks and loader workers, know what the signal asks for.
            if process.cmdline() != stuck.cmdline():
                return
            process.send_signal(child.DUMP_STACKS)
            log.warning("the stacks of process %d:", process.pid)
            if process.status() == psutil.STATUS_STOPPED:  # it cannot answer
                return
            seconds, deadline = _DUMP_SECONDS, time.monotonic() + _DUMP_SECONDS
            while self.output.poll(seconds):
                self._read_output()
                if (seconds := min(_POLL_SECONDS, deadline - time.monotonic())) < 0:
                    break

    def _signal(self, number: int) -> None:
        if self.pid and self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "was lost, along with the process that kept it"
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    name = next((each.name for each in signal.Signals if each == -exit_code), None)
    return f"was killed by {name or f'signal {-exit_code}'}{_HINTS.get(name or '', '')}"
