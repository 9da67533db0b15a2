"""Shows trainrelay's log and progress: with a bar on a terminal, and as plain lines elsewhere."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from trainrelay.cli.result import escape_controls
from trainrelay.process.events import TrainProgress, subscribed
from trainrelay.secrets import without_credentials

_LINE_SECONDS = 30


class Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.verbose = bool(os.environ.get("TRAINRELAY_DEBUG"))
        self._console = Console(stderr=True, highlight=False)
        self._terminal = sys.stderr.isatty() and not self._console.is_dumb_terminal
        self._bar: Progress | None = None
        self._first: TrainProgress | None = None
        self._first_at = self._line_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO or self.verbose:
            self._print(without_credentials(record.getMessage()), record.levelno >= logging.WARNING)

    def silence_libraries(self) -> None:
        """Call this once Prefect is imported, because it sets up a console log of its own."""
        if not self.verbose:
            for name in ("", "mlflow", "prefect._internal"):
                logging.getLogger(name).handlers = [logging.NullHandler()]

    def stop_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _print(self, text: str, warning: bool = False) -> None:
        text = escape_controls(f"warning: {text}" if warning else text)
        if self._terminal:
            self._console.print(Text(text, "yellow" if warning else ""), soft_wrap=True)
        else:
            print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)

    def show_progress(self, event: TrainProgress) -> None:
        now = time.monotonic()
        if self._first is None or self._first.attempt != event.attempt:
            self._first, self._first_at, self._line_at = event, now, now
        figures = _figures(event, event.step - self._first.step, now - self._first_at)
        if self._terminal:
            self._draw_bar(event, "  ".join(figures))
        elif event.finished or now - self._line_at > _LINE_SECONDS:
            self._line_at = now
            self._print(", ".join(figures))

    def _draw_bar(self, event: TrainProgress, text: str) -> None:
        if self._bar is None:
            stage = TextColumn("{task.description}", markup=False)
            figures = TextColumn("{task.fields[text]}", markup=False)
            self._bar = Progress(stage, BarColumn(20), figures, console=self._console)
            self._bar.add_task(event.stage, total=event.total, text=text)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=event.step, text=text)
        if event.finished:
            self.stop_bar()


def _figures(event: TrainProgress, steps: int, seconds: float) -> Iterator[str]:
    """The attempt has taken `steps` in `seconds` since its first event."""
    yield f"step {event.step}" + (f"/{event.total}" if event.total else "")
    yield f"loss {event.loss:.4g}"
    if steps > 0:
        rate = steps / seconds
        yield f"{rate:.3g} steps/s" if rate < 100 else f"{rate:.0f} steps/s"
        if event.total and not event.finished:
            yield f"{timedelta(seconds=round(max(0, event.total - event.step) / rate))} left"


@contextmanager
def console_display(only: tuple[str, ...] = ()) -> Iterator[Display]:
    """With `only`, it shows just warnings and the loggers of these names, and no progress."""
    display, logger = Display(), logging.getLogger("trainrelay")
    logger.addHandler(display)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    if not display.verbose:
        warnings.simplefilter("ignore")
    with ExitStack() as stack:
        stack.callback(display.stop_bar)
        if only and not display.verbose:
            display.addFilter(lambda r: r.levelno > logging.INFO or r.name.startswith(only))
        else:
            stack.enter_context(subscribed(TrainProgress, display.show_progress))
        yield display
