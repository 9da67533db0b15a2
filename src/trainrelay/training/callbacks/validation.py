"""Validation during training, and early stopping."""

import logging
from dataclasses import dataclass
from typing import Any

from trainrelay.build import build_validation_data
from trainrelay.evaluation.evaluator import Evaluator
from trainrelay.evaluation.monitor import Ranking, get_metric
from trainrelay.evaluation.scores import format_metrics
from trainrelay.recipe.code.builder import Builder
from trainrelay.training.callbacks.eval_weights import EvalWeights
from trainrelay.training.callbacks.loss_logger import LossLogger
from trainrelay.training.loop import Callback, Loop
from trainrelay.training.state import TrainState

log = logging.getLogger(__name__)


class ValidationCallback(Callback):
    def __init__(
        self,
        builder: Builder,
        loop: Loop,
        monitor: dict[str, str],
        weights: EvalWeights,
        loss_logger: LossLogger,
    ) -> None:
        self.builder, self.loop, self.monitor = builder, loop, monitor
        self.weights, self.loss_logger = weights, loss_logger
        recipe, objective, strategy = builder.recipe, loop.objective, loop.strategy
        self.ranking = Ranking(monitor["mode"], recipe.checkpoint.keep.best)
        with strategy.rank_zero_first():
            self.data = build_validation_data(builder)
        self.fingerprint = self.data.samples.fingerprint()
        self.evaluator = Evaluator(recipe, self.data, objective, strategy, recipe.data.workers)

    def after_step(self) -> None:
        state = self.loop.state
        if not (state.stopping or self.loop.period_ends(self.builder.recipe.monitor.every)):
            return
        self.loss_logger.read()
        with self.weights.applied() as model:
            metrics = self.evaluator.evaluate(model)
        value = get_metric(self.builder, metrics, self.monitor["metric"], ("monitor", "metric"))
        self.ranking.add(value, state.step)
        state.metrics, self.loop.validated = metrics, True
        state.log({f"val/{key}": value for key, value in metrics.items()})
        mark = "" if self.ranking.stale else " (best)"
        log.info("step %d: validation %s%s", state.step, format_metrics(metrics), mark)

    def stateful(self) -> dict[str, Any]:
        return {"ranking": self.ranking}


@dataclass
class EarlyStopping(Callback):
    state: TrainState
    validation: ValidationCallback
    patience: int | None

    def after_validation(self) -> None:
        metric, stale = self.validation.monitor["metric"], self.validation.ranking.stale
        if self.patience and stale >= self.patience and not self.state.stopping:
            log.info("stopping early: no better %s in %d validations", metric, stale)
            self.state.stop()
