"""One attempt at one stage: the job of the training process."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import load_state, read_weights
from trainrelay.distributed.communicator import SINGLE_PROCESS, Communicator
from trainrelay.distributed.process_group import (
    GlooCommunicator,
    init_process_group,
    losing_peers,
)
from trainrelay.distributed.rank import ONLY_RANK, RankInfo
from trainrelay.errors import Damaged
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import Stage
from trainrelay.runs import exports
from trainrelay.runs.context import RunContext
from trainrelay.store.base import Run
from trainrelay.training.callbacks.checkpoint import CheckpointCallback
from trainrelay.training.callbacks.metric_logger import MetricLogger
from trainrelay.training.custom_loop.stage import train_by_function
from trainrelay.training.device import choose_device
from trainrelay.training.imported import save_imported
from trainrelay.training.preflight.checks import check_trainer
from trainrelay.training.strategies.base import Strategy
from trainrelay.training.trainer import Trainer
from trainrelay.warm_start.initialize import warm_start

log = logging.getLogger(__name__)


@losing_peers()
def train(context: RunContext, index: int, rank: RankInfo = ONLY_RANK) -> records.StageResult:
    assert context.attempt is not None
    run, stage = context.run, context.loaded.stages[index]
    recipe = stage.recipe
    context.outage_retry.on_wait = child.heartbeat
    strategy = _strategy(Builder(context.loaded, stage), rank)
    _use_first_threads(run, rank, strategy.comm)
    awaited = partial(exports.awaited_steps, run, recipe.export)
    comm = GlooCommunicator() if rank.world_size > 1 else SINGLE_PROCESS
    attempt = Attempt(run, context.attempt, recipe.checkpoint.keep, awaited, comm)
    manager = CheckpointManager(attempt, index, recipe.checkpoint, context.outage_retry)
    if recipe.train.function:
        return records.record_result(run, index, train_by_function(context, stage, manager))
    if recipe.trains:
        _train(context, stage, manager, strategy)
    elif manager.resume() is None:
        save_imported(context, context.builder(stage), manager)
    child.step = None
    result = attempt.finish()
    return strategy.comm.on_rank_zero(lambda: records.record_result(run, index, result))


def _strategy(builder: Builder, rank: RankInfo) -> Strategy:
    device = choose_device(builder, rank)
    if rank.world_size == 1:
        return Strategy(device)
    init_process_group(rank, device)
    # Imported here, because one process has no use for them.
    if builder.recipe.train.strategy == "fsdp":
        from trainrelay.training.strategies.fsdp import FSDPStrategy

        return FSDPStrategy(device, rank)
    from trainrelay.training.strategies.ddp import DDPStrategy

    return DDPStrategy(device, rank)


def _use_first_threads(run: Run, rank: RankInfo, comm: Communicator) -> None:
    """Rounding depends on the number of threads, so every attempt uses the first one's."""
    here = max(1, torch.get_num_threads() // rank.local_world_size)
    key = "threads" if rank.world_size == 1 else f"threads.{rank.world_size}"
    if (first := int(comm.on_rank_zero(lambda: run.record(key, str(here))))) != here:
        log.info("using %d threads, not %d: the run began with that many", first, here)
    torch.set_num_threads(first)


def _train(
    context: RunContext, stage: Stage, manager: CheckpointManager, strategy: Strategy
) -> None:
    trainer, resumed = _restored(context, stage, manager, strategy)
    settings, ranks = stage.recipe.train, strategy.comm.world_size
    pids = ", ".join(map(str, strategy.comm.all_gather(os.getpid())))
    log.info(
        "%sattempt %d %s step %d on %s, in %s",
        f"stage {stage.name}: " if len(context.loaded.stages) > 1 else "",
        manager.attempt.number,
        "resumes from" if resumed else "starts at",
        trainer.training.step,
        trainer.training.device,
        f"processes {pids} ({settings.strategy})" if ranks > 1 else f"process {pids}",
    )
    flush = trainer.losses.curves.flush
    manager.track(trainer.objects, trainer.weights, flush, ["model"], trainer.ALIKE)
    saving = CheckpointCallback(
        manager, stage, trainer.losses, trainer.validation, trainer.evidence
    )
    try:
        trainer.run(saving.after_step)
    finally:
        manager.drain()  # what was saved before a failure is sound, and the retry starts from it
    manager.wait()


def _restored(
    context: RunContext, stage: Stage, manager: CheckpointManager, strategy: Strategy
) -> tuple[Trainer, bool]:
    """From this stage's newest checkpoint, or the last stage's best, or else `warm_start`."""
    run, settings = context.run, stage.recipe.warm_start
    previous = records.results(run.info().records).get(stage.index - 1)
    comm, first_step = strategy.comm, previous.step if previous else 0
    attempt = manager.attempt

    def build(initialise: Callable[[torch.nn.Module], None]) -> Trainer:
        builder, curves = context.builder(stage), MetricLogger(run, silent=not comm.is_rank_zero)
        return Trainer(builder, strategy, curves, attempt.number, first_step, initialise)

    # Built before a checkpoint is read, so that the weights are read straight into the model.
    blank = build(lambda _: None) if manager.has_checkpoint() else None
    if (state := manager.resume(blank.objects if blank else None)) and blank:
        check_trainer(context, attempt, blank)
        load_state(blank.objects, state, attempt.live[-1].step)
        return blank, True
    blank, started = None, []  # there was one if all of this stage's checkpoints were damaged

    def initialise(model: torch.nn.Module) -> None:
        if previous:
            load_state({"model": model}, {"model": _best_weights(run, previous)}, previous.best)
        elif settings:
            started.append(
                strategy.in_turn(lambda: warm_start(context, settings, model, comm.is_rank_zero))
            )

    trainer = build(initialise)
    if started and settings and settings.state:
        trainer.take_over(*started[0])
    check_trainer(context, attempt, trainer)
    return trainer, False


def _best_weights(run: Run, previous: records.StageResult) -> dict[str, Any]:
    try:
        return read_weights(run.files, read_history(run).choose(previous.best))
    except Damaged as damage:
        raise Damaged(
            f"this stage starts from the last one's best checkpoint, at step {previous.best}, "
            f"which is damaged: {damage}. Restore it from a backup, or start again under a new id"
        ) from None
