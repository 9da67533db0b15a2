"""Validation during training, and early stopping."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import nn

from trainrelay.build import build_validation_data
from trainrelay.checkpoint.protocol import policy
from trainrelay.evaluation.evaluator import Evaluator
from trainrelay.evaluation.monitor import Ranking, get_metric
from trainrelay.evaluation.scores import format_metrics
from trainrelay.recipe.code.builder import Builder
from trainrelay.training.callbacks.loss_logger import LossLogger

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
        self.data = self.loop.strategy.in_turn(lambda: build_validation_data(builder))
        self.fingerprint = self.data.samples.fingerprint()
        self.evaluator = Evaluator(
            self.recipe,
            self.data,
            self.loop.objective,
            self.loop.strategy,
            self.recipe.data.workers,
        )

    def is_due(self) -> bool:
        loop, training, every = self.loop, self.loop.training, self.recipe.monitor.every
        return training.stopping or policy.period_ends(every, training.step, loop.finished_epoch)

    def after_step(self) -> None:
        training, settings = self.loop.training, self.recipe.monitor
        if not self.is_due():
            return
        self.losses.read()
        with self.shipped() as model:
            metrics = self.evaluator.evaluate(model)
        name = self.monitor["metric"]
        self.ranking.add(
            get_metric(self.builder, metrics, name, ("monitor", "metric")), training.step
        )
        training.metrics = metrics
        training.log({f"val/{key}": value for key, value in metrics.items()})
        mark = "" if self.ranking.stale else " (best)"
        log.info("step %d: validation %s%s", training.step, format_metrics(metrics), mark)
        if settings.patience and self.ranking.stale >= settings.patience and not training.stopping:
            log.info("stopping early: no better %s in %d validations", name, self.ranking.stale)
            training.stop()
        for listener in self.listeners:
            listener(metrics)
