"""Scores the ONNX files of two versions side by side, in one pass over the same rows."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from trainrelay import gpus
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.runner import choose_provider
from trainrelay.artifact.schema import BATCH, WEIGHTS
from trainrelay.artifact.versions import open_version
from trainrelay.build import build_validation_data
from trainrelay.data.raw_rows import find_raw_rows
from trainrelay.errors import DataError
from trainrelay.evaluation.comparison.paired_pass import PairedPass
from trainrelay.evaluation.language import likelihood
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.evaluation.scores import Batch, score_predictors
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.registry.decision import ScoredVersion
from trainrelay.registry.interface import breaking_changes, class_names
from trainrelay.registry.scoring.added_classes import count_classes
from trainrelay.registry.scoring.batches import PromotionBatches
from trainrelay.registry.scoring.champion_data import ChampionData, or_none, stage_of
from trainrelay.registry.scoring.fingerprint import store_fingerprint, take_fingerprint
from trainrelay.registry.scoring.generation import TextScorer
from trainrelay.registry.scoring.predictor import (
    Contestant,
    RowPredictor,
    TensorPredictor,
    as_structured,
    dropping_out,
)
from trainrelay.registry.scoring.regression import ValueObjective, is_regressor, value_reader
from trainrelay.registry.scoring.same_rows import Fingerprint
from trainrelay.registry.scoring.translation import Translator
from trainrelay.runs.context import RunContext
from trainrelay.store.mlflow.registered_model import CHECKPOINT_TAG, RegisteredModel


class Scorer:
    def __init__(
        self,
        context: RunContext,
        model: RegisteredModel,
        version: int,
        settings: PromoteConfig,
        store: bool = True,
    ) -> None:
        """`version` is the challenger, and `context` its run's. Without `store` it only reads."""
        self.context, self.model, self.version = context, model, version
        self.settings, self.store = settings, store
        self._artifacts: dict[int, ModelArtifact] = {}

    @cached_property
    def reference(self) -> ReferenceModel:
        """Its model has no weights, and only shows what structure the objective expects.

        Its data is what decides: `data.test` if there is one.
        """
        reference = ReferenceModel.untrained(self._builder)
        if self._builder.recipe.data.test:
            reference.data = build_validation_data(reference.builder, "test")
        return reference

    def monitor(self) -> dict[str, str] | None:
        """The metric that decides, and its mode. None without validation data."""
        return self._monitor if self.context.recipe.data.val else None

    def score(self, to_beat: int | None) -> tuple[ScoredVersion, ScoredVersion | None]:
        """A fault of a version's own leaves it unscored. A fault of the data is raised."""
        new = ScoredVersion(self.version)
        if not self.context.recipe.data.val or not (challenger := self._fetch(new)):
            return new, None
        with dropping_out(new):  # serving does not need the weights, which are large
            self.context.outage_retry(challenger.artifact.verify, leaving_out=[WEIGHTS])
        if new.unscored:
            return new, None
        if self._generates:
            return new, self._score_texts(challenger, to_beat)
        if challenger.artifact.has_processor and not find_raw_rows(self.reference.data.samples):
            raise DataError(
                f"data.{self._data_key} has no raw rows, so a version with a processor cannot be "
                "scored on it; give it raw(index), or raw_rows() if it is a stream"
            )
        if self.store:
            store_fingerprint(self.context, self._fingerprint)
        old = None if to_beat is None else ScoredVersion(to_beat)
        champion = self._fetch(old) if old else None
        if not (champion and self._compare(challenger, champion)):
            self._measure([self._own_predictor(challenger)], self.reference)
        self._add_required_figures(challenger)
        return new, old

    @cached_property
    def _builder(self) -> Builder:
        checkpoint = self.context.outage_retry(self.model.tags, self.version).get(CHECKPOINT_TAG)
        return self.context.builder(stage_of(self.context, checkpoint))

    @cached_property
    def _generates(self) -> bool:
        """The version says, since a resume may have changed the run's export settings."""
        challenger = self._fetch(ScoredVersion(self.version))
        if challenger is None:
            return self.context.recipe.export.generation
        return "generation" in challenger.result.metadata

    @property
    def _data_key(self) -> str:
        return "test" if self.reference.builder.recipe.data.test else "val"

    @property
    def _monitor(self) -> dict[str, str]:
        if self._generates:
            return likelihood.MONITOR
        return self._by_value.monitor if self._by_value else self._own_monitor

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return take_fingerprint(self.reference.builder)

    @cached_property
    def _own_monitor(self) -> dict[str, str]:
        monitor = resolve_monitor(self.reference.builder, self.reference.objective)
        assert monitor is not None
        return monitor

    @cached_property
    def _by_value(self) -> ValueObjective | None:
        """What scores in place of the recipe's objective, for a regressor whose data has truths."""
        challenger = self._fetch(ScoredVersion(self.version))
        raw = find_raw_rows(self.reference.data.samples)
        if not (challenger and is_regressor(challenger.result.metadata) and raw and raw.truth):
            return None
        return ValueObjective(self.reference.objective.metrics(), self._own_monitor, raw.truth)

    def _fetch(self, result: ScoredVersion) -> Contestant | None:
        retry, number = self.context.outage_retry, result.version
        with dropping_out(result):
            if number not in self._artifacts:
                self._artifacts[number] = retry(open_version, self.model, number)
            artifact = self._artifacts[number]
            retry(artifact.onnx_files)
            result.metadata = artifact.metadata
            return Contestant(result, artifact)
        return None

    def _score_texts(self, challenger: Contestant, to_beat: int | None) -> ScoredVersion | None:
        old = None if to_beat is None else ScoredVersion(to_beat)
        champion = self._fetch(old) if old else None
        if champion and breaking_changes(challenger.result.metadata, champion.result.metadata):
            champion = None
        scorer = TextScorer(self._builder, self.settings, self.context.outage_retry)
        scorer.measure(challenger, champion)
        return old

    def _own_predictor(self, challenger: Contestant) -> TensorPredictor:
        kind = RowPredictor if challenger.artifact.has_processor else TensorPredictor
        read = value_reader(challenger) if self._by_value else as_structured
        return kind(challenger, read, self.reference.builder.recipe.seed)

    def _compare(self, challenger: Contestant, champion: Contestant) -> bool:
        """Score both. False, with neither scored, if the champion cannot be given the same data."""
        if breaking_changes(challenger.result.metadata, champion.result.metadata):
            return False
        if challenger.artifact.has_processor and champion.artifact.has_processor:
            return self._compare_on_rows(challenger, champion)
        return self._compare_on_tensors(challenger, champion)

    def _compare_on_rows(self, challenger: Contestant, champion: Contestant) -> bool:
        by_value, objective = self._by_value, self.reference.objective
        with dropping_out(champion.result):
            self.context.outage_retry(lambda: champion.processor)
            read = (
                value_reader(champion) if by_value else Translator(champion, challenger, objective)
            )
        if champion.result.unscored:
            return False
        if isinstance(read, Translator) and read.lacks_classes and self._monitor["mode"] == "min":
            read.base_rates = count_classes(self.reference, len(read.new_classes))
            if read.base_rates is None:
                champion.result.unscored = (
                    f"its {self._monitor['metric']} on the classes that it lacks depends on how "
                    "common they are. Give the objective a method labels(batch)"
                )
                return False
        old = RowPredictor(champion, read, self.reference.builder.recipe.seed)
        self._measure([self._own_predictor(challenger), old], self.reference)
        if old.refused_rows:
            self._compare_on_what_fits(challenger, old, [self.reference])
        return True

    def _compare_on_tensors(self, challenger: Contestant, champion: Contestant) -> bool:
        """Only fair if the data set still makes the tensors that it made for the champion."""
        result, wider = champion.result, challenger.dynamic_axes > champion.dynamic_axes
        with dropping_out(result):
            data = ChampionData(self.context, self.reference, champion.artifact.metadata)
        result.data_change = None if result.unscored else data.find_change(self._fingerprint, wider)
        if result.unscored or result.data_change:
            return False
        new = self._own_predictor(challenger)
        old = TensorPredictor(champion, new.read, new.seed)
        self._measure([new, old], self.reference)
        if wider and old.refused_rows:
            others = data.references(self._data_key)
            self._compare_on_what_fits(challenger, old, [self.reference, *others])
        return True

    def _compare_on_what_fits(
        self, challenger: Contestant, old: TensorPredictor, references: Sequence[ReferenceModel]
    ) -> None:
        """The champion's callers send only what it takes, so that is what both are compared on."""
        if challenger.result.unscored:
            return

        def count_rows(reference: ReferenceModel) -> int:
            groups = PromotionBatches(reference, old.takes_raw_rows, old.takes).groups()
            return or_none(sum, map(len, groups)) or 0

        counts = list(map(count_rows, references))
        if not any(counts):
            why = f": {old.result.unscored}" if old.takes_raw_rows else " in its shape"
            old.result.unscored = f"it takes no row of data.{self._data_key}{why}"
            return
        old.result.unscored, again = None, _anew(challenger)
        reference = references[counts.index(max(counts))]
        self._measure([self._own_predictor(again), old], reference, only_what_fits=True)
        old.result.challenger_figures = again.result.figures

    def _add_required_figures(self, challenger: Contestant) -> None:
        """`require` may also name metrics that only a regressor's own objective has."""
        result = challenger.result
        if self._by_value and result.figures and self.settings.require.keys() - result.figures:
            again = RowPredictor(
                _anew(challenger), as_structured, self.reference.builder.recipe.seed
            )
            self._measure([again], self.reference, own_objective=True)
            result.figures = again.result.figures | result.figures

    def _measure(
        self,
        predictors: Sequence[TensorPredictor],
        reference: ReferenceModel,
        only_what_fits: bool = False,
        own_objective: bool = False,
    ) -> None:
        """Gives each predictor its figures. The challenger's comes first."""
        recipe, new, old = reference.builder.recipe, predictors[0], predictors[-1]
        provider = choose_provider(reference.settings.provider, gpus.is_available())
        batched = all(any(BATCH in shape for shape in each.version.shapes) for each in predictors)
        reference.data.batch_size = recipe.val_batch_size if batched else 1
        for predictor in predictors:
            predictor.start(provider)
        source = PromotionBatches(
            reference, new.takes_raw_rows, old.takes if only_what_fits else None
        )
        batches: Iterable[Batch] = source
        objective: Any = reference.objective
        if self._by_value and not own_objective:
            objective, batches = self._by_value, self._by_value.with_truths(source)
        if old is new:
            new.finish(score_predictors([new], batches, objective)[0], source.first_row)
            return
        classes = class_names(new.result.metadata) or None
        paired = PairedPass(objective, self._monitor, self.settings, recipe.seed, classes)
        for predictor, own in zip(predictors, paired.score(predictors, batches), strict=True):
            predictor.finish(own, source.first_row)
        if not (new.result.unscored or old.result.unscored):
            old.result.comparison = paired.result()


def _anew(version: Contestant) -> Contestant:
    """For another pass, which leaves the figures of the first as they are."""
    other = copy.copy(version)
    other.result = ScoredVersion(version.result.version, version.result.metadata)
    return other
