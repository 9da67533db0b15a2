"""Validation during training, and early stopping."""

import logging
from collections.abc import Callable

from trainrelay.checkpoint import policy
from trainrelay.recipe.targets import Builder
from trainrelay.training.evaluation import evaluate, figures
from trainrelay.training.losses import Losses
from trainrelay.training.monitor import Ranking, measured
from trainrelay.training.parts import validation_data

log = logging.getLogger(__name__)


class Validation:
    def __init__(self, builder: Builder, losses: Losses, monitor: dict[str, str]) -> None:
        self.builder, self.losses, self.monitor = builder, losses, monitor
        self.loop, self.recipe = losses.loop, builder.recipe
        self.ranking = Ranking(monitor["mode"], self.recipe.checkpoint.keep.best)
        self.listeners: list[Callable[[dict[str, float]], None]] = []
        strategy = self.loop.strategy
        data = strategy.in_turn(lambda: validation_data(builder))
        self.fingerprint = data.samples.fingerprint()
        workers = self.recipe.data.workers
        self.batches = data.batches(workers, strategy.device.type == "cuda", strategy.team)
        if workers:
            iter(self.batches)  # forks the workers now, before another thread can hold a lock

    def after_step(self) -> None:
        loop, training, settings = self.loop, self.loop.training, self.recipe.monitor
        due = policy.period_ends(settings.every, training.step, loop.finished_epoch)
        if not (due or training.stopping):
            return
        self.losses.read()
        model = training.model if training.ema is None else training.ema
        metrics = evaluate(
            model, loop.objective, self.batches, training.device, self.recipe.seed, loop.strategy
        )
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
