"""Shows trainrelay's log: under a progress bar on a terminal, and as plain lines elsewhere."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.text import Text

from trainrelay.secrets import without_credentials
from trainrelay.store.base import Run

_LINE_SECONDS = 30


class Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.run: Run | None = None
        """The run that the command has opened, once it has."""
        self.verbose = bool(os.environ.get("TRAINRELAY_DEBUG"))
        self._console = Console(stderr=True, highlight=False)
        self._terminal = sys.stderr.isatty() and not self._console.is_dumb_terminal
        self._bar: tuple[Progress, TaskID] | None = None
        self._first: tuple[int, int, float] | None = None
        self._line_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self.run = getattr(record, "run", self.run)
        if hasattr(record, "progress"):
            self._progress(record.progress)
        elif record.levelno >= logging.INFO or self.verbose:
            self._line(without_credentials(record.getMessage()), record.levelno >= logging.WARNING)

    def silence_libraries(self) -> None:
        """Call this once Prefect is imported, because it sets up a console log of its own."""
        if not self.verbose:
            for name in ("", "mlflow", "prefect._internal"):
                logging.getLogger(name).handlers = [logging.NullHandler()]

    def stop_bar(self) -> None:
        if self._bar:
            self._bar[0].stop()
            self._bar = None

    def _line(self, text: str, warning: bool = False) -> None:
        text = f"warning: {text}" if warning else text
        if self._terminal:
            self._console.print(Text(text, "yellow" if warning else ""), soft_wrap=True)
        else:
            print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)

    def _progress(self, facts: dict[str, Any]) -> None:
        step, total, now = facts["step"], facts["total"], time.monotonic()
        if self._first is None or self._first[0] != facts["attempt"]:
            self._first = facts["attempt"], step, now
            self._line_at = now
        parts = [f"step {step}" + (f"/{total}" if total else ""), f"loss {facts['loss']:.4g}"]
        if step > self._first[1]:
            rate = (step - self._first[1]) / (now - self._first[2])
            parts.append(f"{rate:.3g} steps/s" if rate < 100 else f"{rate:.0f} steps/s")
            if total and not facts["finished"]:
                parts.append(f"{timedelta(seconds=round(max(0, total - step) / rate))} left")
        if self._terminal:
            self._draw(facts, "  ".join(parts))
        elif facts["finished"] or now - self._line_at > _LINE_SECONDS:
            self._line_at = now
            self._line(", ".join(parts))

    def _draw(self, facts: dict[str, Any], text: str) -> None:
        if self._bar is None:
            stage, figures = (TextColumn(f"{{task.{key}}}", markup=False) for key in _FIELDS)
            bar = Progress(stage, BarColumn(20), figures, console=self._console)
            self._bar = bar, bar.add_task(facts["stage"], total=facts["total"], text=text)
            bar.start()
        self._bar[0].update(self._bar[1], completed=facts["step"], text=text)
        if facts["finished"]:
            self.stop_bar()


_FIELDS = "description", "fields[text]"


@contextmanager
def console_display() -> Iterator[Display]:
    display, logger = Display(), logging.getLogger("trainrelay")
    logger.addHandler(display)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    if not display.verbose:
        warnings.simplefilter("ignore")
    try:
        yield display
    finally:
        display.stop_bar()
