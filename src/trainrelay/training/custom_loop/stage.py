"""One attempt at a stage that `train.function` trains."""

from typing import Any

from torch import nn

from trainrelay.build import build_model, build_objective, build_seeded
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import load_state, read_weights
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import Stage
from trainrelay.runs.context import RunContext
from trainrelay.training.callbacks.loggers import MetricLogger
from trainrelay.training.custom_loop.folder import empty_folder
from trainrelay.training.custom_loop.handle import FOLDER, MODEL, RETURNED, RunHandle
from trainrelay.training.custom_loop.result import save_result
from trainrelay.training.preflight.checks import check_data
from trainrelay.training.strategies.base import Strategy
from trainrelay.training.trainer import log_start, previous_result
from trainrelay.warm_start.initialize import warm_start


def train_by_function(
    context: RunContext, stage: Stage, manager: CheckpointManager, strategy: Strategy
) -> records.StageResult:
    """The stage's last checkpoint is also its best."""
    state = manager.resume() or {}
    if RETURNED not in state:
        _train(context, stage, manager, strategy, state)
    child.step = None
    step = manager.attempt.finish().step
    return records.StageResult(step, step)


def _train(
    context: RunContext, stage: Stage, manager: CheckpointManager, strategy: Strategy, state: Any
) -> None:
    builder, curves, attempt = context.builder(stage), MetricLogger(context.run), manager.attempt
    previous = previous_result(context.run, stage)
    first_step, device = previous.step if previous else 0, strategy.device
    manager.catch_stop_signals()
    model = _starting_model(context, builder, previous).to(device)
    builder = builder.with_values(model=model)
    objective = build_objective(builder, device)
    monitor = resolve_monitor(builder, objective)
    log_start(context, stage, strategy, manager.newest_step or first_step, resumes=bool(state))
    curves.start()
    with empty_folder(context.run.run_id, attempt.number) as folder:
        folder.load_state_dict(state.get(FOLDER, {}))
        run = RunHandle(builder, model, device, folder, manager, curves, monitor, first_step)
        if state:
            run._unrestored = {key: state[key] for key in state if key not in (FOLDER, MODEL)}
            state.clear()  # Its memory is then free once the function has restored it.
        check_data(context, attempt, builder)
        try:
            returned = build_seeded(builder, "train", "function", first=run)
        finally:
            manager.drain()
            # A trainer may turn the signal into another error, or catch it and return early.
            manager.stop_if_requested()
        save_result(builder, objective, run, returned)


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
