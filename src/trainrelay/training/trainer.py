"""Puts one stage's parts together around the loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainrelay.build import build_model, build_objective, build_training_data, with_lengths
from trainrelay.data.training import DataPosition
from trainrelay.data.validation import ValidationData
from trainrelay.distributed.communicator import Communicator
from trainrelay.errors import RecipeError
from trainrelay.evaluation.evidence import Evidence, EvidenceRecorder
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.generators import HeldGenerators
from trainrelay.reproducibility.side_effects import detach_cached
from trainrelay.training.callbacks.ema import MovingAverage
from trainrelay.training.callbacks.hooks import Hooks
from trainrelay.training.callbacks.loss_logger import LossLogger
from trainrelay.training.callbacks.lr_scheduler import SchedulerCallback
from trainrelay.training.callbacks.metric_logger import MetricLogger
from trainrelay.training.callbacks.schedule_free import EvalPoint, is_schedule_free
from trainrelay.training.callbacks.validation import ValidationCallback
from trainrelay.training.loop import Action, Loop
from trainrelay.training.optimizer import build_optimizer, freeze
from trainrelay.training.preflight.probe import readable
from trainrelay.training.state import TrainState
from trainrelay.training.strategies.base import Strategy
from trainrelay.warm_start.report import LoadReport
from trainrelay.warm_start.trainer_state import take_over
from trainrelay.warm_start.weights import Weights

log = logging.getLogger(__name__)


class Trainer:
    """`initialise` gives the model the weights that the stage starts from."""

    ALIKE = ("model", "optimizer", "ema", "ema_residuals", "eval_point")
    """The objects that are the same in every process."""

    def __init__(
        self,
        builder: Builder,
        strategy: Strategy,
        curves: MetricLogger,
        attempt: int,
        first_step: int,
        initialise: Callable[[torch.nn.Module], None],
    ) -> None:
        recipe, device, comm = builder.recipe, strategy.device, strategy.comm
        self.data = strategy.in_turn(lambda: build_training_data(builder, comm))
        builder = with_lengths(builder, self.data)
        model = build_model(builder).train()
        builder = builder.with_values(model=model)
        initialise(model)
        freeze(builder, model)
        if recipe.train.ema:
            detach_cached(model)
        strategy.place(builder, model)
        objective = build_objective(builder, device)
        steps = builder.values.get("total_steps")
        optimizer = build_optimizer(builder, model)
        self.builder = builder = builder.with_values(optimizer=optimizer)
        training = TrainState(
            model, optimizer, device, attempt, first_step, steps and first_step + steps
        )
        training.rank, training.processes = comm.rank, comm.world_size
        training._log = lambda values: curves.add(training.step, values)
        self.training, self.loop = training, Loop(training, objective, recipe, strategy)
        self.losses = LossLogger(self.loop, curves, builder.stage.name)
        self.objects: dict[str, Any] = {"model": model, "optimizer": optimizer, "loop": self.loop}
        """Everything that affects the future."""
        self.objects["losses"] = self.losses
        self.after_step: list[Action] = [self.losses.after_step]
        if self.loop.scaler.is_enabled():
            self.objects["scaler"] = self.loop.scaler
        if hasattr(objective, "state_dict"):
            self.objects["objective"] = objective
        self._attach(builder)

    def _attach(self, builder: Builder) -> None:
        loop, training, recipe = self.loop, self.training, builder.recipe
        monitor = resolve_monitor(builder, loop.objective)
        self.validation = (
            ValidationCallback(builder, self.losses, monitor, self._shipped) if monitor else None
        )
        listeners = self.validation.listeners if self.validation else []
        self._attach_shipped(builder)
        if self.validation:
            self.validation.evaluator.start_workers()
        self.schedule = schedule = (
            SchedulerCallback(builder, loop.objective, monitor) if recipe.train.scheduler else None
        )
        if schedule:
            training.scheduler = self.objects["scheduler"] = schedule.scheduler
            self.after_step.append(
                lambda: schedule.after_step(loop.stage_step, loop.finished_epoch)
            )
            listeners.append(schedule.after_validation)
        self.hooks = hooks = Hooks(builder, training, loop.strategy.comm)
        self.objects |= hooks.stateful()
        self.after_step.append(partial(hooks.call, "after_step"))
        self._validated: tuple[int, Evidence | None] = (-1, None)
        if recipe.train.hooks:
            listeners.append(self._before_late_hooks)
        listeners.append(lambda _: hooks.call("after_validation"))
        if self.validation:
            self.objects["ranking"] = self.validation.ranking
            self.after_step.append(self.validation.after_step)
        self.after_step.append(self._end_if_stopping)
        fingerprints = {"data.train": self.data.samples.fingerprint()}
        if self.validation:
            fingerprints["data.val"] = self.validation.fingerprint
        self.objects["data"] = _SameData(fingerprints, loop.strategy.comm)
        # Before any state is restored, so that whatever it changes is changed only once.
        hooks.call("on_start")
        loop.generators = HeldGenerators(
            {"model": training.model, "objective": loop.objective, "hooks": hooks.hooks}
        )
        if training.stopping:
            raise builder.error(("train", "hooks"), ": stop() in on_start leaves no step to save")

    def _attach_shipped(self, builder: Builder) -> None:
        """What stands between the model that trains and the one that is validated and exported."""
        training, strategy, recipe = self.training, self.loop.strategy, builder.recipe
        model, optimizer, self._ema = training.model, training.optimizer, None
        self._eval_point = EvalPoint(model, optimizer) if is_schedule_free(optimizer) else None
        if recipe.train.ema:
            self._ema = MovingAverage(model, strategy.twin(model), recipe.train.ema)
            training.ema = self.objects["ema"] = self._ema.average
            if self._ema.residuals.halves:
                self.objects["ema_residuals"] = self._ema.residuals
            self.after_step.append(partial(self._average, self._ema))
        elif self._eval_point:
            self.objects["eval_point"] = self._eval_point
        shipped = model if training.ema is None else training.ema
        with self._evidence_rows() as data:
            self._recorder = EvidenceRecorder(recipe, data, self.loop.objective, shipped, strategy)

    @contextmanager
    def _evidence_rows(self) -> Iterator[ValidationData | None]:
        """Without `data.val`, the training rows as the gate reads them."""
        if self.validation:
            yield self.validation.data
            return
        own = self.data.samples
        with readable(self.builder, "train", own.collate) as samples:
            if samples is None:
                yield None
            else:
                rows = replace(samples, purpose="load validation", rebuilt=own.rebuilt)
                yield ValidationData(rows, self.builder.recipe.val_batch_size)

    def _average(self, ema: MovingAverage) -> None:
        may_ship = self.validation.is_due() if self.validation else self.training.stopping
        with self._eval_point.applied() if self._eval_point else nullcontext():
            ema.update(self.loop.stage_step, exact=may_ship)
        if self.hooks.hooks:  # They may read the average at any step, or write to it.
            ema.copy_unaveraged()

    @contextmanager
    def _shipped(self) -> Iterator[torch.nn.Module]:
        if self._ema:
            if not self.hooks.hooks:
                self._ema.copy_unaveraged()
            yield self._ema.average
        else:
            with self._eval_point.applied() if self._eval_point else nullcontext():
                yield self.training.model

    def _end_if_stopping(self) -> None:
        if self.training.stopping:
            if self._eval_point:
                self._eval_point.finish()
            self.hooks.call("on_end")

    def _before_late_hooks(self, _: object) -> None:
        late = ("after_validation", "on_end") if self.training.stopping else ("after_validation",)
        if any(hasattr(hook, event) for hook in self.hooks.hooks for event in late):
            self._validated = self.training.step, self._record()

    def _record(self) -> Evidence | None:
        with self._shipped() as model:
            return self._recorder.record(model)

    def evidence(self) -> Evidence | None:
        """For the checkpoint that is about to be taken."""
        found, (step, validated) = self._record(), self._validated
        if found and validated and step == self.training.step:
            found["changed_after_validation"] = found["outputs"] != validated["outputs"]
        return found

    @property
    def weights(self) -> str:
        """The object that is validated and exported."""
        return next(name for name in ("ema", "eval_point", "model") if name in self.objects)

    def take_over(self, weights: Weights, report: LoadReport) -> None:
        """Go on from another job's optimizer, EMA, step and best value."""
        training, per_epoch = self.training, self.data.steps_per_epoch
        step, best = take_over(
            weights, report, training.model, training.optimizer, training.ema, per_epoch
        )
        if self._eval_point and weights.optimizer:
            self._eval_point.take_over(weights.optimizer)
        place = (
            DataPosition(*divmod(step, per_epoch))
            if per_epoch
            else DataPosition(weights.epoch or 0)
        )
        training.step, training.epoch, self.loop.place = step, place.epoch, place
        if self.loop.is_at_end():
            raise RecipeError(
                f"warm_start.state: the source is at step {step}, with {place.epoch} epochs done, "
                "so this recipe has nothing left to train; train.epochs and train.steps count "
                "from the source's start"
            )
        if self.schedule:
            self.schedule.advance(step, per_epoch)
        if self.validation and best is not None:
            metric, mode = self.validation.monitor["metric"], self.validation.monitor["mode"]
            if weights.best_mode in (None, mode) and weights.best_metric in (None, metric):
                self.validation.ranking.inherited = best
            else:
                log.warning("the source's best value is of another metric, so it is not taken over")

    def run(self, save: Action) -> None:
        if self.training.stopping:
            return
        steps = self.data.steps(self.loop.place, pin=self.training.device.type == "cuda")
        self.losses.curves.start()
        before: list[Action] = [partial(self.hooks.call, "before_step"), self.losses.before_step]
        self.loop.run(steps, before, [*self.after_step, save])


class _SameData:
    def __init__(self, fingerprints: dict[str, str], comm: Communicator) -> None:
        self.fingerprints = fingerprints
        for key, leads in comm.broadcast(fingerprints).items():
            if fingerprints[key] != leads:
                raise RecipeError(
                    f"{key} differs between the processes: rank 0 has {leads}, and rank "
                    f"{comm.rank} has {fingerprints[key]}. Each must see the same, whole data set"
                )

    def state_dict(self) -> dict[str, str]:
        return self.fingerprints

    def load_state_dict(self, state: dict[str, str]) -> None:
        for key, now in self.fingerprints.items():
            if state[key] != now:
                raise RecipeError(
                    f"{key} has changed since the checkpoint: it had {state[key]}, and now has "
                    f"{now}. Restore the data, or start a new run. To pin a run's files, "
                    "use data.prepare"
                )
