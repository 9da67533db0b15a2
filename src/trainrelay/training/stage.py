"""One attempt at one stage: restores or initialises the model, and trains it."""

import logging
from functools import partial

import torch

from trainrelay.build import build_model, build_objective, build_validation_data
from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import load_state, read_weights
from trainrelay.distributed.communicator import SINGLE_PROCESS, Communicator, RankInfo
from trainrelay.distributed.deferred import recorder_of
from trainrelay.distributed.process_group import GlooCommunicator, report_lost_peers
from trainrelay.errors import Damaged
from trainrelay.evaluation.evaluator import Evaluator
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.evaluation.scores import format_metrics
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import Stage
from trainrelay.runs import exports
from trainrelay.runs.context import RunContext
from trainrelay.store.base import Run
from trainrelay.training.callbacks.checkpoint import CheckpointCallback
from trainrelay.training.callbacks.loggers import MetricLogger
from trainrelay.training.custom_loop.stage import train_by_function
from trainrelay.training.device import choose_device
from trainrelay.training.preflight.checks import check_trainer
from trainrelay.training.strategies.base import Strategy, start_strategy
from trainrelay.training.trainer import Trainer, build_model_and_data, log_start, previous_result
from trainrelay.warm_start.initialize import warm_start

log = logging.getLogger(__name__)


@report_lost_peers()
def train(context: RunContext, index: int, rank: RankInfo) -> records.StageResult:
    assert context.attempt is not None
    run, stage = context.run, context.loaded.stages[index]
    recipe = stage.recipe
    device = choose_device(Builder(context.loaded, stage), rank)
    strategy = start_strategy(recipe.train.strategy, device, rank)
    _use_first_threads(run, rank, strategy.comm)
    awaited = partial(exports.awaited_steps, run, recipe.export)
    # Saves run in another thread, so they need a process group of their own.
    comm = GlooCommunicator() if rank.world_size > 1 else SINGLE_PROCESS
    attempt = Attempt(run, context.attempt, recipe.checkpoint.keep, awaited, comm)
    manager = CheckpointManager(attempt, index, recipe.checkpoint, context.outage_retry)
    if recipe.train.function:
        result = train_by_function(context, stage, manager, strategy)
        return records.record_result(run, index, result)
    if recipe.trains:
        _train_in_loop(context, stage, manager, strategy)
    elif manager.resume() is None:
        _import_weights(context, context.builder(stage), manager, strategy)
    child.step = None
    result = attempt.finish()
    return strategy.comm.on_rank_zero(lambda: records.record_result(run, index, result))


def _use_first_threads(run: Run, rank: RankInfo, comm: Communicator) -> None:
    """Rounding depends on the number of threads, so every attempt uses the first one's."""
    here = max(1, torch.get_num_threads() // rank.local_world_size)
    key = "threads" if rank.world_size == 1 else f"threads.{rank.world_size}"
    if (first := int(comm.on_rank_zero(lambda: run.record(key, str(here))))) != here:
        log.info("using %d threads, not %d: the run began with that many", first, here)
    torch.set_num_threads(first)


def _train_in_loop(
    context: RunContext, stage: Stage, manager: CheckpointManager, strategy: Strategy
) -> None:
    # Built before a checkpoint is read, so that the weights are read straight into the model.
    trainer = None
    if manager.has_checkpoint():
        trainer = Trainer(context, build_model_and_data(context.builder(stage), strategy), strategy)
    saved = manager.resume(trainer.objects if trainer else None)
    if not (trainer and saved):
        del trainer  # There was one if all of this stage's checkpoints were damaged.
        trainer = _initialised_trainer(context, stage, strategy)
    checks = check_trainer(context, manager.attempt, trainer)
    if saved:
        load_state(trainer.objects, saved, manager.attempt.live[-1].step)
    log_start(context, stage, strategy, trainer.state.step, resumes=bool(saved))
    del saved  # It holds a copy of the optimizer's state.
    try:
        trainer.run([*checks, CheckpointCallback(manager, trainer)])
    finally:
        manager.drain()  # What was saved before a failure is sound, and the retry starts from it.
    manager.wait()


def _initialised_trainer(context: RunContext, stage: Stage, strategy: Strategy) -> Trainer:
    """It starts from the previous stage's best weights, or else from `warm_start`."""
    built, config = build_model_and_data(context.builder(stage), strategy), stage.recipe.warm_start
    if previous := previous_result(context.run, stage):
        _load_best_weights(built.model, context.run, previous)
    if previous or not config:
        return Trainer(context, built, strategy)
    with strategy.rank_zero_first():
        source, report = warm_start(context, config, built.model, strategy.comm.is_rank_zero)
    trainer = Trainer(context, built, strategy)
    if config.state:
        trainer.take_over(source, report)
    return trainer


def _import_weights(
    context: RunContext, builder: Builder, manager: CheckpointManager, strategy: Strategy
) -> None:
    """With `warm_start` and no `train`, the source's weights become the checkpoint at step 0."""
    recipe = builder.recipe
    assert recipe.warm_start is not None
    if recipe.warm_start.optional:
        raise builder.error(("warm_start", "optional"), " needs train, or nothing would be trained")
    model = build_model(builder)
    warm_start(context, recipe.warm_start, model)
    objective, metrics = build_objective(builder.with_values(model=model), strategy.device), {}
    if monitor := resolve_monitor(builder, objective):
        data = build_validation_data(builder)
        evaluator = Evaluator(recipe, data, objective, strategy, recipe.data.workers)
        metrics = evaluator.evaluate(model.to(strategy.device))
        log.info("validation %s", format_metrics(metrics))
        metric_logger = MetricLogger(context.run)
        metric_logger.add(0, {f"val/{name}": value for name, value in metrics.items()})
        context.outage_retry(metric_logger.flush)
    manager.track({"model": model}, "model", finite=[])
    manager.save(CheckpointInfo(0, 0, finite(metrics), monitor, None))
    manager.wait()


def _load_best_weights(model: torch.nn.Module, run: Run, previous: records.StageResult) -> None:
    try:
        best = read_history(run).choose(previous.best)
        weights = read_weights(run.files, best, recorder=recorder_of(model))
    except Damaged as damage:
        raise Damaged(
            f"this stage starts from the last one's best checkpoint, at step {previous.best}, "
            f"which is damaged: {damage}. Restore it from a backup, or start again under a new id"
        ) from None
    load_state({"model": model}, {"model": weights}, previous.best)
