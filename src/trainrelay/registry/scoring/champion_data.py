"""Builds the challenger's validation data with what the champion had, to see what that changes."""

import copy
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from trainrelay.artifact.schema import ModelMetadata
from trainrelay.build import build_validation_data
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Interrupted, Killed, Outage
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.process.job import Job
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import Stage
from trainrelay.registry.scoring import fingerprint, substitutions
from trainrelay.registry.scoring.fingerprint import stored_fingerprint, take_fingerprint
from trainrelay.registry.scoring.same_rows import Cause, Fingerprint, changed_tensors
from trainrelay.registry.scoring.substitutions import DATA, Substitution, Values, values_of
from trainrelay.runs import lifecycle
from trainrelay.runs.context import PREPARED, RunContext
from trainrelay.store.lookup import default_store

log = logging.getLogger(__name__)

T = TypeVar("T")


def stage_of(context: RunContext, checkpoint: str | None) -> Stage:
    """The stage that trained the checkpoint with this digest, or else the last."""
    stages = context.loaded.stages
    live = read_history(context.run).live if len(stages) > 1 else []
    return next((stages[each.stage] for each in live if each.sha256 == checkpoint), stages[-1])


class ChampionData:
    def __init__(
        self, context: RunContext, reference: ReferenceModel, metadata: ModelMetadata
    ) -> None:
        """`context` and `reference` are the challenger's, and `metadata` is the champion's."""
        run_id = metadata["run_id"]
        self.context, self.reference = context, reference
        store, self.reopened = default_store(), None
        # A run that was deleted cannot be reopened, but its files stay until they are purged.
        run = context.outage_retry(store.run, replace(context.run.info(), run_id=run_id))
        self.champion = RunContext(run, context.loaded)
        if reopened := or_none(context.outage_retry, lifecycle.reopen_as_stored, store, run_id):
            self.champion = self.reopened = reopened
        self.new = values_of(reference.builder.recipe, reference.builder.values["data"])
        stage = reopened and stage_of(reopened, metadata["checkpoint_sha256"])
        self.old = values_of((stage or reference.builder).recipe, self.champion.stored(PREPARED))
        self.substitutions = substitutions.find(self.old, self.new)

    def find_change(self, present: Fingerprint, sizes_may_differ: bool) -> str | None:
        """How the same rows now give other tensors than they gave the champion, if they do."""
        changed = partial(changed_tensors, sizes_may_differ=sizes_may_differ)
        for why, old, new, cause in self._pairs(present):
            if not changed(old, new, cause):
                continue
            # Data that draws from a generator with no seed differs even from itself.
            again = self._second_fingerprint
            if changed(present, again, "setting", is_random=True):
                break
            if what := changed(old, new, cause, is_random=again.summaries != present.summaries):
                return f"the same validation rows now give other {what}, since {why}"
        for each in self.substitutions:
            if each.is_fitted_for_objective(self.new) and or_none(self._rescales, each):
                return f"the objective now reads the outputs otherwise, since {each} has changed"
        return None

    def references(self, key: str) -> Iterator[ReferenceModel]:
        """Copies of the challenger's, with `data.KEY` built from some of the champion's values."""
        for each in self.substitutions:
            builder = _with_values(self.reference.builder, each.into_new(self.new))
            if data := or_none(build_validation_data, builder, key):
                reference = copy.copy(self.reference)
                reference.data = data
                yield reference

    @cached_property
    def _second_fingerprint(self) -> Fingerprint:
        return take_fingerprint(self.reference.builder)

    def _pairs(self, present: Fingerprint) -> Iterator[tuple[str, Fingerprint, Fingerprint, Cause]]:
        """What may be the same rows, as the champion has them and as the challenger does."""
        for each in self.substitutions:
            why, cause = f"{each} has changed", each.cause(present.length)
            if old := self._fingerprint(each.into_new(self.new)):
                yield why, old, present, cause
            # The champion's value may not suit new rows, as a vocabulary that lacks their words.
            elif (old := self._fingerprint(self.old)) and (
                new := self._fingerprint(each.into_old(self.old))
            ):
                yield why, old, new, cause
        if self.reopened and self.reopened.code_digest != self.context.code_digest:
            choices = [self.new, self.old | {DATA: self.new[DATA]}, self.old]
            job = Job(fingerprint_with_own_code, self.reopened, choices)
            what = "the process that was to load the champion's validation data"
            if old := or_none(self.reopened.run_quiet_job, job, what):
                yield "the code that loads them has changed", old, present, "setting"
        if then := stored_fingerprint(self.champion):
            for new in filter(None, (present, stored_fingerprint(self.context))):
                yield "something that the data set reads or fits has changed", then, new, "time"

    def _rescales(self, change: Substitution) -> bool:
        """Whether the metrics get other values, as when the objective scales the targets."""
        reference = self.reference
        batch = reference.batch(next(reference.groups()))
        outputs = reference.outputs(reference.inputs(batch))
        old, new = (
            fingerprint.metric_inputs(_with_values(reference.builder, values), outputs, batch)
            for values in (change.into_new(self.new), self.new)
        )
        return not np.allclose(old, new, atol=1e-4)

    def _fingerprint(self, values: Values) -> Fingerprint | None:
        return or_none(lambda: take_fingerprint(_with_values(self.reference.builder, values)))


def fingerprint_with_own_code(context: RunContext, choices: Sequence[Values]) -> Fingerprint | None:
    """The job of a process that has the champion's code. It takes the first values that work."""
    builder = context.builder()
    if re.search(r"\$(?!data)", str(builder.recipe.objective.args)):  # such as $model
        builder = ReferenceModel.untrained(builder).builder
    found = (or_none(take_fingerprint, _with_values(builder, values)) for values in choices)
    return next(filter(None, found), None)


def _with_values(builder: Builder, values: Values) -> Builder:
    recipe = substitutions.apply(builder.recipe, values)
    return fingerprint.with_recipe(builder, recipe).with_values(data=values[DATA])


def or_none(function: Callable[..., T], *arguments: Any) -> T | None:
    """None if it fails: an earlier night's files may be gone, or not suit the present code."""
    try:
        return function(*arguments)
    except (Outage, Interrupted, Killed, MemoryError):
        raise
    except Exception as error:
        log.debug("cannot rebuild the champion's data in this way: %s", error)
        return None
