"""Scores the ONNX files of two versions side by side, in one pass over the validation data."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from trainrelay import tree
from trainrelay.artifact.runner import OnnxRunner, choose_provider, latency_ms
from trainrelay.artifact.schema import BATCH, WEIGHTS
from trainrelay.artifact.versions import open_version
from trainrelay.checkpoint.format.manifest import finite
from trainrelay.errors import Outage, TrainrelayError
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.evaluation.scores import Batch, Predictor, Scores, score_predictors
from trainrelay.export.errors import last_line
from trainrelay.export.reference_model import ReferenceModel, Row
from trainrelay.registry.decision import ScoredVersion
from trainrelay.registry.interface import breaking_changes
from trainrelay.registry.scoring.champion_data import ChampionData, or_none, stage_of
from trainrelay.registry.scoring.fingerprint import store_fingerprint, take_fingerprint
from trainrelay.registry.scoring.same_rows import Fingerprint
from trainrelay.reproducibility.seeding import reseed
from trainrelay.runs.context import RunContext
from trainrelay.store.mlflow.registered_model import CHECKPOINT_TAG, RegisteredModel


class VersionPredictor(Predictor):
    """A version's ONNX file while it is scored. It drops out at its first fault."""

    def __init__(self, version: int, seed: int) -> None:
        self.result, self.seed = ScoredVersion(version), seed
        self.met_other_shape = False

    def fetch(self, model: RegisteredModel) -> None:
        self.artifact = open_version(model, self.result.version)
        self.files = self.artifact.onnx_files()
        self.result.metadata = self.artifact.metadata

    def start(self, provider: str) -> None:
        names = [each["name"] for each in self.artifact.signature["inputs"]]
        with self.dropping_out():
            self.runner = OnnxRunner(self.files[0], names, provider, torch.get_num_threads())

    def predict(self, batch: Batch) -> Any:
        inputs, structure = batch.shared
        return tree.with_tensors(structure, self._run(inputs))

    def score(self, batch: Batch, scores: Scores) -> None:
        self.met_other_shape |= not self._takes(batch.shared[0])
        reseed(self.seed, "score", batch.number)
        if not self.result.unscored:
            with self.dropping_out():
                super().score(batch, scores)

    def finish(self, scores: Scores, one_row: Sequence[torch.Tensor]) -> None:
        if not self.result.unscored:
            with self.dropping_out():
                figures = scores.compute()
                figures["latency_ms"] = latency_ms(lambda: self._run(one_row))
                figures["size_mb"] = sum(file.stat().st_size for file in self.files) / 1e6
                self.result.figures = finite(figures)

    @contextmanager
    def dropping_out(self) -> Iterator[None]:
        """An error in this block is the version's own fault, and leaves it unscored."""
        try:
            yield
        except Outage:
            raise
        except Exception as error:
            is_plain = isinstance(error, TrainrelayError)
            self.result.unscored = str(error) if is_plain else last_line(error)

    @property
    def shapes(self) -> list[list[int | str]]:
        return [each["shape"] for each in self.artifact.signature["inputs"]]

    @property
    def dynamic_axes(self) -> int:
        """How many axes of its inputs may have any size, beside the batch's."""
        return sum(isinstance(n, str) and n != BATCH for shape in self.shapes for n in shape)

    def groups_that_fit(self, reference: ReferenceModel) -> Iterator[list[Row]]:
        """As `ReferenceModel.groups`, with only the rows that fit its signature."""
        for rows in reference.groups():
            if fit := [r for r in rows if self._takes(tree.tensors(reference.inputs_of([r])))]:
                yield fit

    def count_rows_that_fit(self, reference: ReferenceModel) -> int:
        return or_none(sum, map(len, self.groups_that_fit(reference))) or 0

    def _takes(self, inputs: Sequence[torch.Tensor]) -> bool:
        return all(
            isinstance(size, str) or size == given
            for shape, tensor in zip(self.shapes, inputs, strict=False)
            for size, given in zip(shape, tensor.shape, strict=False)
        )

    def _run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(torch.from_numpy, self.runner([x.contiguous().numpy() for x in inputs])))


class Scorer:
    def __init__(self, context: RunContext, model: RegisteredModel, version: int) -> None:
        """`version` is the challenger, and `context` is its run's."""
        self.context, self.model, self.version = context, model, version

    @cached_property
    def reference(self) -> ReferenceModel:
        """Its model has no weights. It only shows what structure the objective expects."""
        checkpoint = self.context.outage_retry(self.model.tags, self.version).get(CHECKPOINT_TAG)
        return ReferenceModel.untrained(self.context.builder(stage_of(self.context, checkpoint)))

    def monitor(self) -> dict[str, str] | None:
        if not self.context.recipe.data.val:
            return None
        return resolve_monitor(self.reference.builder, self.reference.objective)

    def score(self, to_beat: int | None) -> tuple[ScoredVersion, ScoredVersion | None]:
        """A fault of a version's own leaves it unscored. A fault of the data is raised."""
        if not self.context.recipe.data.val:
            return ScoredVersion(self.version), None
        challenger = self._fetch(self.version)
        if not challenger.result.unscored:
            with challenger.dropping_out():  # serving does not need the weights, which are large
                self.context.outage_retry(challenger.artifact.verify, leaving_out=[WEIGHTS])
        if challenger.result.unscored:
            return challenger.result, None
        store_fingerprint(self.context, self._fingerprint)
        champion = None if to_beat is None else self._fetch(to_beat)
        if champion is None or not self._compare(challenger, champion):
            _measure([challenger], self.reference, self.reference.groups())
        return challenger.result, champion.result if champion else None

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return take_fingerprint(self.reference.builder)

    def _fetch(self, version: int) -> VersionPredictor:
        predictor = VersionPredictor(version, self.reference.builder.recipe.seed)
        with predictor.dropping_out():
            self.context.outage_retry(predictor.fetch, self.model)
        return predictor

    def _compare(self, challenger: VersionPredictor, champion: VersionPredictor) -> bool:
        """Score both. False, with neither scored, if the champion cannot be given the same data."""
        new, old, reference = challenger.result, champion.result, self.reference
        if old.unscored or breaking_changes(new.metadata, old.metadata):
            return False
        wider = challenger.dynamic_axes > champion.dynamic_axes
        with champion.dropping_out():
            data = ChampionData(self.context, reference, champion.artifact.metadata)
        old.data_change = None if old.unscored else data.find_change(self._fingerprint, wider)
        if old.unscored or old.data_change:
            return False
        _measure([challenger, champion], reference, reference.groups())
        if new.unscored or not (wider and champion.met_other_shape):
            return True
        # The champion's callers send only what it takes, so that is what both are compared on.
        reference = max([reference, *data.references()], key=champion.count_rows_that_fit)
        if not champion.count_rows_that_fit(reference):
            old.unscored = "no row of data.val has the shape that it takes"
            return True
        old.unscored, again = None, copy.copy(challenger)
        again.result = ScoredVersion(new.version)
        _measure([again, champion], reference, champion.groups_that_fit(reference))
        old.challenger_figures = again.result.figures
        return True


def _measure(
    predictors: Sequence[VersionPredictor], reference: ReferenceModel, groups: Iterable[list[Row]]
) -> None:
    """Gives each predictor its figures. `groups` is lazy, so it takes the batch size set here."""
    recipe, one_row = reference.builder.recipe, list[torch.Tensor]()

    def batches() -> Iterator[Batch]:
        for number, rows in enumerate(groups):
            batch = reference.batch(rows)
            reseed(recipe.seed, "validate", number)
            inputs = reference.inputs(batch)
            if number == 0:
                structure = reference.outputs(inputs)
                one_row.extend(tree.tensors(reference.inputs_of(rows[:1])))
            yield Batch(number, batch, shared=(tree.tensors(inputs), structure))

    provider = choose_provider(reference.settings.provider, torch.cuda.is_available())
    batched = all(any(BATCH in shape for shape in each.shapes) for each in predictors)
    reference.data.batch_size = recipe.val_batch_size if batched else 1
    for predictor in predictors:
        predictor.start(provider)
    scores = score_predictors(predictors, batches(), reference.objective)
    for predictor, own in zip(predictors, scores, strict=True):
        predictor.finish(own, one_row)
