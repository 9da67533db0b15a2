"""One attempt at a stage that `train.function` trains."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainrelay.build import build_model, build_objective, build_seeded, build_validation_data
from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.format.manifest import Checkpoint, CheckpointInfo, finite
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import load_state, read_state, read_weights
from trainrelay.checkpoint.stateful import unwrapped
from trainrelay.evaluation.evaluator import Evaluator
from trainrelay.evaluation.monitor import get_metric, resolve_monitor
from trainrelay.evaluation.scores import format_metrics
from trainrelay.evaluation.strategy import InferenceStrategy
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import Stage
from trainrelay.runs.context import RunContext
from trainrelay.training.callbacks.metric_logger import MetricLogger
from trainrelay.training.custom_loop.folder import empty_folder
from trainrelay.training.custom_loop.handle import FOLDER, RETURNED, RunHandle
from trainrelay.training.custom_loop.saved_best import better_saved
from trainrelay.training.custom_loop.saves import MODEL, Saves
from trainrelay.training.custom_loop.trained import evidence_of, trained_module
from trainrelay.training.device import choose_device
from trainrelay.training.preflight.checks import check_data
from trainrelay.warm_start.initialize import warm_start

log = logging.getLogger(__name__)


def train_by_function(context: RunContext, stage: Stage, attempt: Attempt) -> records.StageResult:
    """The stage's last checkpoint is also its best."""

    def read(checkpoint: Checkpoint) -> dict[str, Any]:
        return read_state(context.run.files, checkpoint) if checkpoint.stage == stage.index else {}

    state = attempt.resume(read) or {}
    if RETURNED not in state:
        _train(context, stage, attempt, state)
    child.step = None
    step = attempt.finish().step
    return records.StageResult(step, step)


def _train(context: RunContext, stage: Stage, attempt: Attempt, state: dict[str, Any]) -> None:
    builder, curves = context.builder(stage), MetricLogger(context.run)
    previous = records.results(context.run.info().records).get(stage.index - 1)
    saves = Saves(attempt, stage, previous.step if previous else 0, curves, context.outage_retry)
    device = choose_device(builder)
    model = _starting_model(context, builder, previous).to(device)
    builder = builder.with_values(model=model)
    objective = build_objective(builder, device)
    saves.monitor = resolve_monitor(builder, objective)
    log.info(
        "%sattempt %d %s step %d on %s, in process %d",
        f"stage {stage.name}: " if len(context.loaded.stages) > 1 else "",
        attempt.number,
        "resumes from" if state else "starts at",
        saves.first_step + saves.step,
        device,
        os.getpid(),
    )
    curves.start()
    with empty_folder(context.run.run_id, attempt.number) as folder:
        resumed = bool(state)
        folder.load_state_dict(state.pop(FOLDER, {}))
        state.pop(MODEL, None)
        run = RunHandle(builder, model, device, folder, saves, dict(state) if resumed else None)
        check_data(context, attempt, builder)
        state.clear()  # so that its memory is free once the function has restored it
        try:
            returned = build_seeded(builder, "train", "function", first=run)
        finally:
            saves.saver.settle()
            # A trainer may turn the signal into another error, or catch it and return early.
            saves.stop_if_asked()
        # A new model, built as an export will build it.
        model = build_model(builder).to(device)
        saves.hold({"model": model, RETURNED: nn.Module()}, "model")
        _load_returned(builder, model, returned)
        _commit(builder, model, objective, run, saves, returned)


def _starting_model(
    context: RunContext, builder: Builder, previous: records.StageResult | None
) -> nn.Module:
    """The same in every attempt, since a function may save only the part that it trains."""
    model = build_model(builder)
    if previous:
        best = read_history(context.run).choose(previous.best)
        load_state({"model": model}, {"model": read_weights(context.run.files, best)}, best.step)
    elif builder.recipe.warm_start:
        warm_start(context, builder.recipe.warm_start, model)
    return model


def _load_returned(builder: Builder, model: nn.Module, returned: Any) -> None:
    path = "train", "function"
    weights = unwrapped(returned).state_dict() if isinstance(returned, nn.Module) else returned
    if not isinstance(weights, Mapping):
        found = "nothing" if returned is None else f"a {type(returned).__name__}"
        raise builder.error(path, f" returned {found}; return the model, or its state_dict")
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        problem = f" returned weights that do not fit the recipe's model. {str(error)[:1500]}"
        raise builder.error(path, problem) from None


def _commit(
    builder: Builder, model: nn.Module, objective: Any, run: RunHandle, saves: Saves, returned: Any
) -> None:
    """Store the returned weights, which `model` holds, or saved ones that validate better."""
    recipe, step = builder.recipe, max(run._logged_step, saves.step + 1)
    metrics: dict[str, float] = {}
    if (trained := trained_module(model, run.model, returned)) is not model:
        non_persistent.copy_buffers(model, trained)
    data = build_validation_data(builder) if saves.monitor else None
    if data and saves.monitor:
        validate = Evaluator(recipe, data, objective, InferenceStrategy(run.device)).evaluate
        metrics = validate(model)
        get_metric(builder, metrics, saves.monitor["metric"], ("monitor", "metric"))
        log.info("the returned weights: validation %s", format_metrics(metrics))
        if _must_compete(builder, saves):
            standing = CheckpointInfo(
                step, builder.stage.index, finite(metrics), saves.monitor, None
            )
            spare, is_own = (
                build_model(builder).to(run.device),
                unwrapped(returned) is run.model,
            )
            if saved := better_saved(saves.attempt, standing, spare, validate, is_own):
                load_state({"model": model}, {"model": saved.weights}, saved.step)
                metrics = saved.metrics
                log.info(
                    "the weights saved at step %d are better, and take their place: validation %s. "
                    "To ship what the function returns all the same, set compete: false",
                    *(saved.step, format_metrics(metrics)),
                )
        run.log(step, {f"val/{name}": value for name, value in metrics.items()})
    saves.saver.evidence = lambda: evidence_of(builder, model, objective, trained, data)
    saves.save_result(step, metrics)


def _must_compete(builder: Builder, saves: Saves) -> bool:
    recipe, is_last = builder.recipe, builder.stage.index == len(builder.loaded.stages) - 1
    wants_latest = is_last and "best" not in recipe.export.checkpoints
    return recipe.compete and saves.has_best and not wants_latest
