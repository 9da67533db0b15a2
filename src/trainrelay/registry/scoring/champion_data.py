"""Builds the challenger's validation data with what the champion had, to see what that changes."""

import copy
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from trainrelay.build import build_validation_data
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Damaged, Interrupted, Killed, Outage
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.process import supervise
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import Stage
from trainrelay.registry.scoring import substitutions
from trainrelay.registry.scoring.fingerprint import given_to_metrics, sketch
from trainrelay.registry.scoring.same_rows import Cause, Fingerprint, changed_tensors
from trainrelay.registry.scoring.substitutions import Values
from trainrelay.runs import code, lifecycle
from trainrelay.runs.context import PREPARED, RunContext
from trainrelay.store.lookup import default_store

log = logging.getLogger(__name__)

T = TypeVar("T")

_SKETCH = "val_sketch"
_STORED_ROWS = 256


def keep_sketch(context: RunContext, present: Fingerprint) -> None:
    """Among the run's files, for the night on which its version is the champion."""
    stored = {
        "summaries": present.summaries[:_STORED_ROWS],
        "labels": {place: values[:_STORED_ROWS] for place, values in present.labels.items()},
        "length": present.length,
    }
    with suppress(Damaged):
        context.once(_SKETCH, lambda: stored)


def stage_of(context: RunContext, checkpoint: str | None) -> Stage:
    """The stage that trained the checkpoint with this digest, or else the last."""
    stages = context.loaded.stages
    live = read_history(context.run).live if len(stages) > 1 else []
    return next((stages[each.stage] for each in live if each.sha256 == checkpoint), stages[-1])


class ChampionData:
    def __init__(
        self, context: RunContext, reference: ReferenceModel, metadata: Mapping[str, Any]
    ) -> None:
        """`context` and `reference` are the challenger's, and `metadata` is the champion's."""
        run_id = metadata["run_id"]
        self.context, self.reference = context, reference
        store, self.reopened = default_store(), None
        # A run that was deleted cannot be reopened, but its files stay until they are purged.
        run = context.outage_retry(store.run, replace(context.run.info(), run_id=run_id))
        self.champion = RunContext(run, context.loaded)
        if reopened := unless_it_fails(
            context.outage_retry, lifecycle.reopen_as_stored, store, run_id
        ):
            self.champion = self.reopened = reopened
        self.new = substitutions.values_of(
            reference.builder.recipe, reference.builder.values["data"]
        )
        stage = reopened and stage_of(reopened, metadata["checkpoint_sha256"])
        self.old = substitutions.values_of(
            (stage or reference.builder.stage).recipe, self.champion.stored(PREPARED)
        )

    def other_tensors(self, present: Fingerprint, sizes_may_differ: bool) -> str | None:
        """How the same rows now give other tensors than they gave the champion, if they do."""
        changed = partial(changed_tensors, sizes_may_differ=sizes_may_differ)
        for why, old, new, cause in self._pairs(present):
            if not changed(old, new, cause):
                continue
            # Data that draws from a generator with no seed differs even from itself.
            again = self._sketched_again
            if changed(present, again, "setting", is_random=True):
                break
            if what := changed(old, new, cause, is_random=again.summaries != present.summaries):
                return f"the same validation rows now give other {what}, since {why}"
        for swap in self._swaps:
            if swap.is_fitted_for_objective(self.new) and unless_it_fails(self._rescales, swap):
                return f"the objective now reads the outputs otherwise, since {swap} has changed"
        return None

    def subjects(self) -> Iterator[ReferenceModel]:
        """The challenger's, each with data that is built from some of the champion's values."""
        for swap in self._swaps:
            builder = _with_values(self.reference.builder, swap.into_new(self.new))
            if data := unless_it_fails(build_validation_data, builder):
                reference = copy.copy(self.reference)
                reference.data = data
                yield reference

    @cached_property
    def _sketched_again(self) -> Fingerprint:
        return sketch(self.reference.builder)

    @cached_property
    def _swaps(self) -> list[substitutions.Swap]:
        return substitutions.swaps(self.old, self.new)

    def _pairs(self, present: Fingerprint) -> Iterator[tuple[str, Fingerprint, Fingerprint, Cause]]:
        """Sketches of what may be the same rows, as the champion and the challenger have them."""
        for swap in self._swaps:
            why, cause = f"{swap} has changed", swap.cause(self.reference.data.samples.length)
            if old := self._sketch(swap.into_new(self.new)):
                yield why, old, present, cause
            # The champion's value may not suit new rows, as a vocabulary that lacks their words.
            elif (old := self._sketch(self.old)) and (new := self._sketch(swap.into_old(self.old))):
                yield why, old, new, cause
        if self.reopened and code.digest(self.reopened) != code.digest(self.context):
            choices = [
                self.new,
                self.old | {substitutions.PREPARED: self.new[substitutions.PREPARED]},
                self.old,
            ]
            if old := unless_it_fails(_in_own_process, self.reopened, choices):
                yield "the code that loads them has changed", old, present, "setting"
        if then := _stored_sketch(self.champion):
            for new in filter(None, (present, _stored_sketch(self.context))):
                yield "something that the data set reads or fits has changed", then, new, "time"

    def _rescales(self, swap: substitutions.Swap) -> bool:
        """Whether the metrics get other values, as when the objective scales the targets."""
        reference = self.reference
        batch = reference.batch(next(reference.groups()))
        outputs = reference.outputs(reference.inputs(batch))
        old, new = (
            given_to_metrics(_with_values(reference.builder, values), outputs, batch)
            for values in (swap.into_new(self.new), self.new)
        )
        return not np.allclose(old, new, atol=1e-4)

    def _sketch(self, values: Values) -> Fingerprint | None:
        return unless_it_fails(lambda: sketch(_with_values(self.reference.builder, values)))


def sketch_with_own_code(context: RunContext, choices: Sequence[Values]) -> Fingerprint | None:
    """The job of a process that has the champion's code. It takes the first values that work."""
    builder = context.builder()
    if re.search(r"\$(?!data)", str(builder.recipe.objective.args)):
        ReferenceModel(builder, None, 0)
    sketches = (unless_it_fails(sketch, _with_values(builder, values)) for values in choices)
    return next(filter(None, sketches), None)


def _in_own_process(context: RunContext, choices: Sequence[Values]) -> Any:
    return supervise.call(
        f"{__name__}:sketch_with_own_code",
        context,
        choices,
        what="the process that was to load the champion's validation data",
        hang_timeout=max(context.recipe.train.hang_timeout, 1800),
        output_level=logging.DEBUG,
    )


def _with_values(builder: Builder, values: Values) -> Builder:
    stage = replace(builder.stage, recipe=substitutions.with_values(builder.recipe, values))
    other = Builder(builder.loaded, stage)
    other.values = {**builder.values, "data": values[substitutions.PREPARED]}
    other.datasets = builder.datasets
    return other


def _stored_sketch(context: RunContext) -> Fingerprint | None:
    with suppress(Damaged):
        return Fingerprint(**stored) if (stored := context.stored(_SKETCH)) else None
    return None


def unless_it_fails(function: Callable[..., T], *arguments: Any) -> T | None:
    """An earlier night's files may be gone, and its values need not suit the present code."""
    try:
        return function(*arguments)
    except (Outage, Interrupted, Killed, MemoryError):
        raise
    except Exception as error:
        log.debug("cannot rebuild the champion's data in this way: %s", error)
        return None
