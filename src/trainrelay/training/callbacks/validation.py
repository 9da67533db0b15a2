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
from trainrelay.training.callbacks.loggers import LossLogger
from trainrelay.training.loop import Callback, Loop

log = logging.getLogger(__name__)


@dataclass
class ValidationCallback(Callback):
    builder: Builder
    loop: Loop
    monitor: dict[str, str]
    weights: EvalWeights
    loss_logger: LossLogger

    def __post_init__(self) -> None:
        recipe, objective, strategy = self.builder.recipe, self.loop.objective, self.loop.strategy
        self.ranking = Ranking(self.monitor["mode"], recipe.checkpoint.keep.best)
        with strategy.rank_zero_first():
            self.data = build_validation_data(self.builder)
        self.fingerprint = self.data.samples.fingerprint()
        self.evaluator = Evaluator(recipe, self.data, objective, strategy, recipe.data.workers)

    def after_step(self) -> None:
        state, config, name = self.loop.state, self.builder.recipe.monitor, self.monitor["metric"]
        if not (state.stopping or self.loop.period_ends(config.every)):
            return
        self.loss_logger.read()
        with self.weights.applied() as model:
            metrics = self.evaluator.evaluate(model)
        self.ranking.add(get_metric(self.builder, metrics, name, ("monitor", "metric")), state.step)
        state.metrics, self.loop.validated = metrics, True
        state.log({f"val/{key}": value for key, value in metrics.items()})
        mark = "" if self.ranking.stale else " (best)"
        log.info("step %d: validation %s%s", state.step, format_metrics(metrics), mark)
        if config.patience and self.ranking.stale >= config.patience and not state.stopping:
            log.info("stopping early: no better %s in %d validations", name, self.ranking.stale)
            state.stop()

    def stateful(self) -> dict[str, Any]:
        return {"ranking": self.ranking}
