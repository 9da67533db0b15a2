"""One attempt at one stage: the job of the training process."""

import logging
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from trainrelay.checkpoint import records
from trainrelay.checkpoint.attempt import Attempt
from trainrelay.checkpoint.history import read_history
from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.checkpoint.restore import load_state, read_state, read_weights
from trainrelay.checkpoint.saver import Saver
from trainrelay.errors import Damaged
from trainrelay.process import child
from trainrelay.recipe.load import Stage
from trainrelay.runs import exports
from trainrelay.runs.context import RunContext
from trainrelay.store.interface import Run
from trainrelay.training.curves import Curves
from trainrelay.training.function.stage import train_by_function
from trainrelay.training.imported import save_imported
from trainrelay.training.saving import Saving
from trainrelay.training.start import warm_start
from trainrelay.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(context: RunContext, index: int) -> records.StageResult:
    assert context.attempt is not None
    run, stage = context.run, context.source.stages[index]
    recipe = stage.recipe
    context.patience.on_wait = child.beat
    _use_first_threads(run)
    attempt = Attempt(
        run,
        context.attempt,
        recipe.checkpoint.keep,
        lambda live: exports.awaited(run, recipe.export, live),
    )
    if recipe.train.function:
        return records.record_result(run, index, train_by_function(context, stage, attempt))
    if recipe.trains:
        _train(context, stage, attempt)
    elif attempt.resume(lambda checkpoint: read_state(run.files, checkpoint)) is None:
        save_imported(context, context.builder(stage), attempt)
    child.step = None
    return records.record_result(run, index, attempt.finish())


def _use_first_threads(run: Run) -> None:
    """Rounding depends on the number of threads, so every attempt uses the first one's."""
    here = torch.get_num_threads()
    if (first := int(run.record("threads", str(here)))) != here:
        log.info("using %d threads, not %d: the run began with that many", first, here)
    torch.set_num_threads(first)


def _train(context: RunContext, stage: Stage, attempt: Attempt) -> None:
    trainer, resumed = _restored(context, stage, attempt)
    log.info(
        "%sattempt %d %s step %d on %s, in process %d",
        f"stage {stage.name}: " if len(context.source.stages) > 1 else "",
        attempt.number,
        "resumes from" if resumed else "starts at",
        trainer.training.step,
        trainer.training.device,
        os.getpid(),
    )
    saver = Saver(attempt, trainer.objects, trainer.weights, stage.recipe.checkpoint.overlap)
    saving = Saving(saver, stage, trainer.losses, trainer.validation, context.patience)
    try:
        trainer.run(saving.after_step)
    finally:
        saver.settle()  # what was saved before a failure is sound, and the retry starts from it
    saver.wait()


def _restored(context: RunContext, stage: Stage, attempt: Attempt) -> tuple[Trainer, bool]:
    """From this stage's newest checkpoint, or the last stage's best, or else `warm_start`."""
    run, settings = context.run, stage.recipe.warm_start
    previous = records.results(run.info().records).get(stage.index - 1)
    builder, curves = context.builder(stage), Curves(run)

    def build(initialise: Callable[[torch.nn.Module], None]) -> Trainer:
        return Trainer(
            builder, curves, attempt.number, previous.step if previous else 0, initialise
        )

    # Built before a checkpoint is read, so that the weights are read straight into the model.
    blank = cache(lambda: build(lambda _: None))

    def read(checkpoint: Checkpoint) -> dict[str, Any] | None:
        if checkpoint.stage != stage.index:
            return None
        return read_state(run.files, checkpoint, into=blank().objects)

    if state := attempt.resume(read):
        load_state(blank().objects, state, attempt.live[-1].step)
        return blank(), True
    if blank.cache_info().currsize:  # all of this stage's checkpoints were damaged
        blank.cache_clear()
        builder, curves = context.builder(stage), Curves(run)
    started = []

    def initialise(model: torch.nn.Module) -> None:
        if previous:
            load_state({"model": model}, {"model": _best_weights(run, previous)}, previous.best)
        elif settings:
            started.append(warm_start(context, settings, model))

    trainer = build(initialise)
    if started and settings and settings.state:
        trainer.take_over(*started[0])
    return trainer, False


def _best_weights(run: Run, previous: records.StageResult) -> dict[str, Any]:
    try:
        return read_weights(run.files, read_history(run).choose(previous.best))
    except Damaged as damage:
        raise Damaged(
            f"this stage starts from the last one's best checkpoint, at step {previous.best}, "
            f"which is damaged: {damage}. Restore it from a backup, or start again under a new id"
        ) from None
