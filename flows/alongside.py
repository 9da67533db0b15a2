"""With `export.checkpoints: [every]`, exports each checkpoint while training goes on."""

import contextvars
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Interrupted, TrainrelayError
from trainrelay.process import supervise
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.tasks.export import export

log = logging.getLogger(__name__)


@contextmanager
def exporting_alongside(
    context: RunContext, progressed: Callable[[], None]
) -> Iterator[tuple[Callable[[int], None], list[ExportRecord]]]:
    """Gives what to call with each saved step, and the list that the exports end up in."""
    settings = context.recipe.export
    made: list[ExportRecord] = []
    known: list[Checkpoint] = []
    flow_context = contextvars.copy_context()
    # One thread, beside the training task: only a task in the main thread gets signals.
    thread = ThreadPoolExecutor(1, "trainrelay-export")

    def export_step(step: int) -> None:
        try:
            known[:] = read_history(context.run, known).live
            for checkpoint in [each for each in known if each.step == step]:
                made.extend(export(context, checkpoint, format) for format in settings.formats)
        except Interrupted:
            pass
        except TrainrelayError as error:
            log.warning("step %d will be exported again after training: %s", step, error)

    def on_save(step: int) -> None:
        progressed()
        if "every" in settings.checkpoints:
            thread.submit(flow_context.run, export_step, step)

    try:
        yield on_save, made
        thread.shutdown()
    except BaseException:
        if "every" in settings.checkpoints:
            with supervise.stopping_children():
                thread.shutdown(cancel_futures=True)
        raise
