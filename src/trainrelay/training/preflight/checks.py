"""Runs the checks at the start of an attempt, and remembers what the next attempt needs of them."""

import json
import logging
from dataclasses import asdict, dataclass, field
from typing import Any

from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.data.validation import micro_batch_size
from trainrelay.errors import RecipeError, suggestion
from trainrelay.recipe.code.builder import Builder
from trainrelay.runs.context import RunContext
from trainrelay.training.callbacks.hooks import EVENTS, misspelt_events
from trainrelay.training.inputs import record_inputs
from trainrelay.training.loop import Callback
from trainrelay.training.loss_weights import is_from_zoo
from trainrelay.training.preflight import same_data
from trainrelay.training.preflight.data_split import refuse_shared_rows
from trainrelay.training.preflight.micro_batches import CutResult, LossMismatch, compare_cut_loss
from trainrelay.training.preflight.stray_parameters import StrayParameters
from trainrelay.training.trainer import Trainer
from trainrelay.unchanged.jobs import note_built_data

log = logging.getLogger(__name__)

_PATH = "preflight/attempt-{:04d}.json"


@dataclass
class _PreflightRecord:
    refuses: bool = True
    """False for a run that began before these checks existed, which must be able to finish."""
    data: dict[str, dict[str, Any]] = field(default_factory=dict)
    cut: list[int] | None = None
    """`accumulate`, `processes` and `local_loss`, as they were tried."""
    weighted: bool = True
    by_shards: bool = False
    """False for a run that began when one worker read every stream, and so finishes that way."""


def check_trainer(context: RunContext, attempt: Attempt, trainer: Trainer) -> list[Callback]:
    """Returns the checks that go on during training.

    Call it before a checkpoint is restored, because hooks may then change the data set.
    """
    builder, step, hooks = trainer.builder, trainer.loop.train_step, trainer.hooks.hooks
    recipe, comm = builder.recipe, step.strategy.comm
    record = comm.on_rank_zero(lambda: _check_data(context, attempt, builder))
    _check_events(builder, hooks, record.refuses)
    trainer.data.starts_by_shards = record.by_shards and not _checkpoints(attempt, builder)
    cut = [recipe.train.accumulate, comm.world_size, int(recipe.train.local_loss)]
    if step.cuts_batches and record.cut != cut:
        record.cut, record.weighted = cut, _check_cut(trainer, record.refuses)
    if not record.weighted:
        step.weight = None
    if not record.refuses and (validation := trainer.validation):
        # The metrics that it has ranked so far came from batches of this size.
        validation.data.batch_size = recipe.data.val_batch_size or micro_batch_size(recipe)
        validation.evaluator.start_workers()
    comm.on_rank_zero(lambda: _store_record(context, attempt, record))
    comm.on_rank_zero(lambda: record_inputs(context, builder, record.data))
    return [StrayParameters(builder, step, hooks)] if record.refuses else []


def check_data(context: RunContext, attempt: Attempt, builder: Builder) -> None:
    """What can be checked for `train.function`, once its data sets are built."""
    _store_record(context, attempt, record := _check_data(context, attempt, builder))
    record_inputs(context, builder, record.data)


def _check_data(context: RunContext, attempt: Attempt, builder: Builder) -> _PreflightRecord:
    before = _load_record(context, attempt)
    trained = _checkpoints(attempt, builder)
    record = before if trained else _PreflightRecord(before.refuses, by_shards=before.by_shards)
    keys = list(builder.datasets)
    if record.refuses and not trained and len(keys) == 2:
        refuse_shared_rows(builder)
    for key in keys:
        now = same_data.describe(builder, key)
        # Until something was validated, the validation set may still be mended.
        if key == "train" or any(each.metrics for each in trained):
            same_data.refuse_changed(builder, key, record.data.get(key, {}), now)
        record.data[key] = now
    note_built_data(context.run, builder, record.data)
    return record


def _checkpoints(attempt: Attempt, builder: Builder) -> list[Any]:
    return [each for each in attempt.live if each.stage == builder.stage.index]


def _check_events(builder: Builder, hooks: list[Any], refuses: bool) -> None:
    for index, hook in enumerate(hooks):
        for name in misspelt_events(hook, hooks):
            problem = f": {type(hook).__name__}.{name} is no event, so it would never be called"
            hint = f" (if it is not meant as one, begin its name with _){suggestion(name, EVENTS)}"
            error = builder.error(("train", "hooks", index), problem + hint)
            if refuses:
                raise error
            log.warning("%s", error)


def _check_cut(trainer: Trainer, refuses: bool) -> bool:
    """Whether the objective's `weight` is to be used."""
    builder, step = trainer.builder, trainer.loop.train_step
    refuses = refuses and not step.config.local_loss
    # A subclass of the zoo's objective has its `weight`, which may not suit the subclass's loss.
    is_inherited = is_from_zoo(step.weight) and not is_from_zoo(step.objective.loss)
    if not (refuses or is_inherited):
        return True
    found, weighted = compare_cut_loss(builder, trainer.data, step, step.weight), True
    if is_inherited and found is not CutResult.SAME:
        by_samples = compare_cut_loss(builder, trainer.data, step, None)
        if found is CutResult.UNKNOWN or not isinstance(by_samples, LossMismatch):
            found, weighted = by_samples, False
    if refuses and isinstance(found, LossMismatch):
        raise _cut_error(builder, found, has_weight=bool(step.weight) and not is_inherited)
    return weighted


def _cut_error(builder: Builder, found: LossMismatch, has_weight: bool) -> RecipeError:
    key = "accumulate" if builder.recipe.train.accumulate > 1 else "processes"
    counts = (
        "The objective's weight(batch) must count the items that its loss is the mean of"
        if has_weight
        else "If the loss is a mean over tokens or pixels, give the objective a method "
        "weight(batch) that counts them"
    )
    return builder.error(
        ("train", key),
        f" cuts each batch, and that changes the loss: {found.samples} samples give "
        f"{found.whole:.6g} together, and {found.cut:.6g} in two parts. {counts}. If it is a sum, "
        "make it a mean. If it has in-batch negatives, replace loss with the methods embed and "
        "whole_batch_loss. If a sample's loss depends on the others in another way, as with "
        "padding that is not masked, leave the batch whole, or set train.local_loss: true to "
        "train on each micro-batch's own loss",
    )


def _load_record(context: RunContext, attempt: Attempt) -> _PreflightRecord:
    """The record of the attempt whose checkpoint this one resumes from."""
    if not attempt.live:
        return _PreflightRecord(by_shards=True)
    path = _PATH.format(attempt.live[-1].attempt)
    try:
        return _PreflightRecord(**json.loads(context.run.files.get(path) or '{"refuses": false}'))
    except (ValueError, TypeError):
        log.warning("%s is damaged, so the data's samples are not compared", path)
        return _PreflightRecord(refuses=False, by_shards=True)


def _store_record(context: RunContext, attempt: Attempt, record: _PreflightRecord) -> None:
    context.run.files.put(_PATH.format(attempt.number), json.dumps(asdict(record)).encode())
