"""Shows how far `predict` has come: with a bar on a terminal, and as plain lines elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator, Sized
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

Batch = TypeVar("Batch", bound=Sized)

_BAR_SECONDS, _LINE_SECONDS = 0.1, 30


def with_progress(
    batches: Iterator[Batch], share_done: Callable[[], float], may_draw: bool
) -> Iterator[Batch]:
    console = Console(stderr=True)
    has_bar = may_draw and console.is_interactive
    columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, TimeRemainingColumn(), console=console, redirect_stdout=False)
    task, count = bar.add_task("", total=1), 0
    started = shown_at = time.monotonic()

    def figures() -> str:
        return f"{count:,} rows, {count / (time.monotonic() - started):,.0f} rows/s"

    if has_bar:
        bar.start()
    try:
        for batch in batches:
            count += len(batch)
            if time.monotonic() - shown_at > (_BAR_SECONDS if has_bar else _LINE_SECONDS):
                shown_at = time.monotonic()
                bar.update(task, completed=share_done(), description=figures())
                if not has_bar:
                    log.info("%.0f%%, %s", 100 * share_done(), figures())
            yield batch
        bar.update(task, completed=1, description=figures())
    finally:
        if has_bar:
            bar.stop()
