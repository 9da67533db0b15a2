"""With `export.checkpoints: [every]`, exports each checkpoint while training goes on."""

import contextvars
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Interrupted, TrainrelayError
from trainrelay.flows.task_set import TaskSet
from trainrelay.process import supervise
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord

log = logging.getLogger(__name__)


class BackgroundExporter:
    def __init__(
        self, context: RunContext, tasks: TaskSet, on_progress: Callable[[], None]
    ) -> None:
        self.context, self.tasks, self.on_progress = context, tasks, on_progress
        self.exports: list[ExportRecord] = []
        self._is_wanted = "every" in context.recipe.export.checkpoints
        self._checkpoints: list[Checkpoint] = []
        self._flow_context = contextvars.copy_context()
        # Training stays in the main thread, because only that thread gets signals.
        self._thread = ThreadPoolExecutor(1, "trainrelay-export")

    def on_save(self, step: int) -> None:
        self.on_progress()
        if self._is_wanted:
            self._thread.submit(self._flow_context.run, self._export, step)

    def _export(self, step: int) -> None:
        try:
            self._checkpoints = read_history(self.context.run, self._checkpoints).live
            for checkpoint in [each for each in self._checkpoints if each.step == step]:
                for format in self.context.recipe.export.formats:
                    self.exports.append(self.tasks.export(self.context, checkpoint, format, False))
        except Interrupted:
            pass
        except TrainrelayError as error:
            log.warning("step %d will be exported again after training: %s", step, error)

    @contextmanager
    def running(self) -> Iterator[Self]:
        """The end of the block waits for the exports. A failure or a signal kills them."""
        try:
            yield self
            self._thread.shutdown()
        except BaseException:
            if self._is_wanted:
                with supervise.stopping_children():
                    self._thread.shutdown(cancel_futures=True)
            raise
