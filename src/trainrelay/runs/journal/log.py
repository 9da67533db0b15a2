"""Stores trainrelay's log among a run's files while it is written, so that a kill leaves it there.

Each process that works on the run writes numbered parts of its own, below `logs/`.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime

from trainrelay.errors import TrainrelayError
from trainrelay.process import events
from trainrelay.secrets import without_credentials
from trainrelay.store.base import Files, Run
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.outage_retry import without_retry
from trainrelay.store.status import RunOutcome

FOLDER = "logs"
PART_BYTES = 500_000
KEPT_PARTS = 20
"""A process keeps its first part, and this many of its newest."""

_UPLOAD_SECONDS = 2
_LAST_UPLOAD_SECONDS = 10
_PROGRESS_SECONDS = 60
_DROPPED = "[earlier lines were dropped here, to bound the log's size]\n"

_current: ContextVar["_LogWriter | None"] = ContextVar("trainrelay.log", default=None)


@contextmanager
def storing_log(run: Run) -> Iterator[None]:
    """Store what is logged during the block, and how the block ends. It never fails the work."""
    writer, logger = _LogWriter(without_retry(run).files), logging.getLogger("trainrelay")
    token = _current.set(writer)
    logger.setLevel(logger.level or logging.INFO)
    logger.addHandler(writer)
    try:
        with events.subscribed(events.TrainProgress, writer.write_progress):
            yield
    except BaseException as error:
        status, cause = RunOutcome.of(error)
        writer.write(f"{status}: {cause['message']}" if cause else status)
        raise
    else:
        writer.write("finished")
    finally:
        logger.removeHandler(writer)
        _current.reset(token)
        writer.finish()


def read_log(run: Run) -> str:
    """All that is stored, oldest first."""
    pieces: list[str] = []
    last: dict[str, int] = {}
    for path in run.files.list(FOLDER):
        writer, _, number = path.removesuffix(".log").rpartition("-")
        # A run that is still writing may have deleted this part since the listing.
        if number.isdecimal() and (content := run.files.get(path)) is not None:
            if int(number) != last.get(writer, -1) + 1:
                pieces.append(_DROPPED)
            last[writer] = int(number)
            pieces.append(content.decode(errors="replace").removesuffix("\n") + "\n")
    return "".join(pieces)


class _LogWriter(logging.Handler):
    """A local file gets each line at once. A remote one is uploaded again, by another thread."""

    def __init__(self, files: Files) -> None:
        super().__init__(logging.INFO)
        self._files, self._name = files, f"{FOLDER}/{datetime.now(UTC):%Y%m%d-%H%M%S.%f}"
        self._part, self._text, self._guard = 0, bytearray(), threading.RLock()
        self._progress_at = time.monotonic()
        self._changed, self._finishing = threading.Event(), threading.Event()
        self._uploader = None
        if not isinstance(files, LocalFiles):
            self._uploader = threading.Thread(target=self._keep_uploading, daemon=True)
            self._uploader.start()

    def emit(self, record: logging.LogRecord) -> None:
        if _current.get() is self:  # Another thread may be working on another run.
            self.write(("warning: " if record.levelno > logging.INFO else "") + record.getMessage())

    def write_progress(self, event: events.TrainProgress) -> None:
        is_due = event.finished or time.monotonic() - self._progress_at > _PROGRESS_SECONDS
        if is_due and _current.get() is self:
            self._progress_at = time.monotonic()
            total = f"/{event.total}" if event.total else ""
            self.write(f"step {event.step}{total}, loss {event.loss:.4g}")

    def write(self, text: str) -> None:
        line = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}Z {without_credentials(text)}\n"
        with self._guard:
            self._text += line.encode(errors="backslashreplace")
            if len(self._text) > PART_BYTES * KEPT_PARTS:  # The store is out, or cannot keep up.
                self._drop_middle()
            if self._uploader:
                self._changed.set()
            else:
                with suppress(OSError, TrainrelayError):  # The next line brings this one along.
                    self._store(self._append)

    def finish(self) -> None:
        self._finishing.set()
        self._changed.set()
        if self._uploader:
            self._uploader.join(_LAST_UPLOAD_SECONDS)

    def _append(self, size: int) -> None:
        file = self._files.local(self._path(self._part))
        file.parent.mkdir(exist_ok=True)
        with file.open("ab") as out:
            out.write(self._text[out.tell() : size])

    def _upload(self, size: int) -> None:
        self._files.put(self._path(self._part), bytes(self._text[:size]))

    def _keep_uploading(self) -> None:
        is_last = False
        while not is_last:
            self._changed.wait()
            self._changed.clear()
            is_last = self._finishing.is_set()
            try:
                self._store(self._upload)
            except TrainrelayError:
                self._changed.set()
            if self._finishing.wait(_UPLOAD_SECONDS):
                self._changed.set()

    def _store(self, put: Callable[[int], None]) -> None:
        """Store the text a part at a time. That of the last part stays, until it is full."""
        while size := self._end_of_line(PART_BYTES):
            put(size)
            if size < PART_BYTES:
                return
            with self._guard:
                del self._text[:size]
                self._part += 1
            if (oldest := self._part - KEPT_PARTS) > 0:
                self._files.delete(self._path(oldest))

    def _drop_middle(self) -> None:
        """The first part may be on its way to the store, and the newest lines say what happened."""
        start, end = self._end_of_line(PART_BYTES), self._end_of_line(len(self._text) // 2)
        if start < end:
            self._text[start:end] = _DROPPED.encode()

    def _end_of_line(self, at: int) -> int:
        with self._guard:
            return self._text.find(b"\n", at - 1) + 1 or len(self._text)

    def _path(self, part: int) -> str:
        return f"{self._name}-{part:06d}.log"
