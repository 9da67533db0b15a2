"""Builds one stage's optimizer, loop and callbacks around a model, and runs them."""

import logging
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from trainrelay.build import build_objective, build_training_data, with_lengths
from trainrelay.checkpoint.protocol import records
from trainrelay.data.training import DataPosition, TrainingData
from trainrelay.errors import RecipeError
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import Stage
from trainrelay.reproducibility.copy_on_write import detach_cached_weights
from trainrelay.reproducibility.generators import HeldGenerators
from trainrelay.runs.context import RunContext
from trainrelay.store.base import Run
from trainrelay.training.callbacks.eval_weights import EvalWeights
from trainrelay.training.callbacks.evidence import EvidenceCallback, build_recorder
from trainrelay.training.callbacks.hooks import UserHooks
from trainrelay.training.callbacks.loggers import LossLogger, MetricLogger
from trainrelay.training.callbacks.lr_scheduler import SchedulerCallback
from trainrelay.training.callbacks.throughput import ThroughputLogger
from trainrelay.training.callbacks.validation import ValidationCallback
from trainrelay.training.loop import Callback, Loop
from trainrelay.training.optimizer import build_optimizer, freeze
from trainrelay.training.preflight.same_data import DataFingerprints
from trainrelay.training.state import TrainState
from trainrelay.training.strategies.base import Strategy
from trainrelay.training.train_step import TrainStep
from trainrelay.warm_start.report import LoadReport
from trainrelay.warm_start.trainer_state import take_over
from trainrelay.warm_start.weights import Weights

log = logging.getLogger(__name__)


class ModelAndData(NamedTuple):
    """What is built first, so that the model can get its initial weights before the optimizer."""

    builder: Builder
    model: nn.Module
    data: TrainingData


def build_model_and_data(builder: Builder, strategy: Strategy) -> ModelAndData:
    with strategy.rank_zero_first():
        data = build_training_data(builder, strategy.comm)
    builder = with_lengths(builder, data)
    model = strategy.build_model(builder).train()
    return ModelAndData(builder.with_values(model=model), model, data)


class Trainer:
    def __init__(self, context: RunContext, built: ModelAndData, strategy: Strategy) -> None:
        self.data = built.data
        self.metric_logger = MetricLogger(context.run, silent=not strategy.comm.is_rank_zero)
        self.loop = _build_loop(context, built, strategy)
        self.state = state = self.loop.state
        state._log = lambda values: self.metric_logger.add(state.step, values)
        self.builder = built.builder.with_values(optimizer=state.optimizer)
        self.callbacks = self._build_callbacks()
        self.objects = self._stateful()
        """Everything that affects the future, by its name in a checkpoint."""
        # Before any state is restored, so that whatever a hook changes is changed only once.
        self.hooks.on_start()
        holders = {"model": state.model, "objective": self.loop.objective}
        self.loop.generators = HeldGenerators(holders | {"hooks": self.hooks.hooks})

    def run(self, more_callbacks: Sequence[Callback]) -> None:
        if self.state.stopping:
            return
        steps = self.data.steps(self.loop.position, pin=self.state.device.type == "cuda")
        self.metric_logger.start()
        self.loop.run(steps, [*self.callbacks, *more_callbacks])

    def _build_callbacks(self) -> list[Callback]:
        """Returns them in the order in which they get each event."""
        builder, loop, recipe = self.builder, self.loop, self.builder.recipe
        monitor = resolve_monitor(builder, loop.objective)
        self.loss_logger = losses = LossLogger(loop, self.metric_logger, builder.stage.name)
        self.eval_weights = weights = EvalWeights(loop, recipe)
        validation = None
        if monitor:
            validation = ValidationCallback(builder, loop, monitor, weights, losses)
        rows = validation.data if validation else self.data
        recorder = build_recorder(builder, loop, weights, rows)
        if validation:
            validation.evaluator.start_workers()
        scheduler = SchedulerCallback(builder, loop, monitor) if recipe.train.scheduler else None
        self.validation, self.scheduler = validation, scheduler
        self.hooks = UserHooks(builder, loop.state, loop.strategy.comm)
        loop.train_step.hooks_change_batches = self.hooks.has("before_step")
        self.evidence = EvidenceCallback(loop, recorder, weights, self.hooks)
        callbacks = losses, weights, scheduler, self.evidence, self.hooks, validation
        return [*filter(None, callbacks), ThroughputLogger(loop, self.metric_logger)]

    def _stateful(self) -> dict[str, Any]:
        state, step = self.state, self.loop.train_step
        objects: dict[str, Any] = {"model": state.model, "optimizer": state.optimizer}
        objects |= {"loop": self.loop, "losses": self.loss_logger}
        if step.scaler.is_enabled():
            objects["scaler"] = step.scaler
        if hasattr(step.objective, "state_dict"):
            objects["objective"] = step.objective
        for callback in self.callbacks:
            objects |= callback.stateful()
        fingerprints = {"data.train": self.data.samples.fingerprint()}
        if self.validation:
            fingerprints["data.val"] = self.validation.fingerprint
        return objects | {"data": DataFingerprints(fingerprints, step.strategy.comm)}

    def take_over(self, weights: Weights, report: LoadReport) -> None:
        """Go on from another job's optimizer, EMA, step and best value."""
        state, per_epoch = self.state, self.data.steps_per_epoch
        step, best = take_over(weights, report, state.model, state.optimizer, state.ema, per_epoch)
        if (eval_point := self.eval_weights.eval_point) and weights.optimizer:
            eval_point.take_over(weights.optimizer)
        epoch, batch = divmod(step, per_epoch) if per_epoch else (weights.epoch or 0, 0)
        self.loop.move_to(step, DataPosition(epoch, batch))
        if state.stopping:
            raise RecipeError(
                f"warm_start.state: the source is at step {step}, with {epoch} epochs done, "
                "so this recipe has nothing left to train; train.epochs and train.steps count "
                "from the source's start"
            )
        if self.scheduler:
            self.scheduler.advance(step, per_epoch)
        if (validation := self.validation) and best is not None:
            metric, mode = validation.monitor["metric"], validation.monitor["mode"]
            if weights.best_mode in (None, mode) and weights.best_metric in (None, metric):
                validation.ranking.inherited = best
            else:
                log.warning("the source's best value is of another metric, so it is not taken over")


def previous_result(run: Run, stage: Stage) -> records.StageResult | None:
    return records.results(run.info().records).get(stage.index - 1) if stage.index else None


def log_start(
    context: RunContext, stage: Stage, strategy: Strategy, step: int, resumes: bool
) -> None:
    pids = ", ".join(map(str, strategy.comm.all_gather(os.getpid())))
    several = f"processes {pids} ({stage.recipe.train.strategy})"
    log.info(
        "%sattempt %d %s step %d on %s, in %s",
        f"stage {stage.name}: " if len(context.loaded.stages) > 1 else "",
        *(context.attempt, "resumes from" if resumes else "starts at", step, strategy.device),
        several if strategy.comm.world_size > 1 else f"process {pids}",
    )


def _build_loop(context: RunContext, built: ModelAndData, strategy: Strategy) -> Loop:
    assert context.attempt is not None
    builder, model, recipe = built.builder, built.model, built.builder.recipe
    freeze(builder, model)
    if recipe.train.ema:
        detach_cached_weights(model)
    strategy.parallelize(builder, model)
    objective = build_objective(builder, strategy.device)
    optimizer = build_optimizer(builder, model)
    previous, steps = previous_result(context.run, builder.stage), builder.values.get("total_steps")
    first_step = previous.step if previous else 0
    last_step = steps and first_step + steps
    state = TrainState(model, optimizer, strategy.device, context.attempt, first_step, last_step)
    state.rank, state.processes = strategy.comm.rank, strategy.comm.world_size
    return Loop(state, TrainStep(state, objective, recipe, strategy), recipe.train)
