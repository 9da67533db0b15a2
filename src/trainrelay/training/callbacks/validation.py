"""Validation during training, and early stopping."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from trainrelay.checkpoint.protocol import policy
from trainrelay.evaluation.evaluate import evaluate, figures
from trainrelay.evaluation.memory import within_memory
from trainrelay.evaluation.monitor import Ranking, measured
from trainrelay.recipe.code.builder import Builder
from trainrelay.training.callbacks.loss_logger import LossLogger
from trainrelay.training.parts import validation_data

log = logging.getLogger(__name__)


class ValidationCallback:
    def __init__(
        self,
        builder: Builder,
        losses: LossLogger,
        monitor: dict[str, str],
        shipped: Callable[[], AbstractContextManager[nn.Module]],
    ) -> None:
        """`shipped` gives the model as it would be exported."""
        self.shipped = shipped
        self.builder, self.losses, self.monitor = builder, losses, monitor
        self.loop, self.recipe = losses.loop, builder.recipe
        self.ranking = Ranking(monitor["mode"], self.recipe.checkpoint.keep.best)
        self.listeners: list[Callable[[dict[str, float]], None]] = []
        self.data = self.loop.strategy.in_turn(lambda: validation_data(builder))
        self.fingerprint = self.data.samples.fingerprint()
        self._loader: dict[int, Iterable[Any]] = {}

    def batches(self) -> Iterable[Any]:
        """Call it early: it forks the workers, while no other thread can hold a lock yet."""
        strategy, size, workers = self.loop.strategy, self.data.size, self.recipe.data.workers
        if size not in self._loader:
            pin = strategy.device.type == "cuda"
            self._loader = {size: self.data.batches(workers, pin, strategy.comm)}
            if workers:
                iter(self._loader[size])
        return self._loader[size]

    def is_due(self) -> bool:
        loop, training, every = self.loop, self.loop.training, self.recipe.monitor.every
        return training.stopping or policy.period_ends(every, training.step, loop.finished_epoch)

    def after_step(self) -> None:
        training, settings = self.loop.training, self.recipe.monitor
        if not self.is_due():
            return
        self.losses.read()
        with self.shipped() as model:
            metrics = within_memory(self.data, self.recipe, lambda: self._evaluate(model))
        name = self.monitor["metric"]
        self.ranking.add(
            measured(self.builder, metrics, name, ("monitor", "metric")), training.step
        )
        training.metrics = metrics
        training.log({f"val/{key}": value for key, value in metrics.items()})
        mark = "" if self.ranking.stale else " (best)"
        log.info("step %d: validation %s%s", training.step, figures(metrics), mark)
        if settings.patience and self.ranking.stale >= settings.patience and not training.stopping:
            log.info("stopping early: no better %s in %d validations", name, self.ranking.stale)
            training.stop()
        for listener in self.listeners:
            listener(metrics)

    def _evaluate(self, model: nn.Module) -> dict[str, float]:
        loop, seed = self.loop, self.recipe.seed
        device = loop.training.device
        return evaluate(model, loop.objective, self.batches(), device, seed, loop.strategy)
