"""Scores the ONNX files of two versions side by side, in one pass over the validation data."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trainrelay import tree
from trainrelay.artifact import runtime
from trainrelay.artifact.schema import WEIGHTS
from trainrelay.artifact.versions import open_version
from trainrelay.checkpoint.format.manifest import finite
from trainrelay.errors import Outage, TrainrelayError, UsageError
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.evaluation.scores import Scores
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.reference_model import ReferenceModel, Row
from trainrelay.export.signature.signature import BATCH
from trainrelay.registry.decision import ScoredVersion, changes
from trainrelay.registry.scoring.champion_data import (
    ChampionData,
    keep_sketch,
    stage_of,
    unless_it_fails,
)
from trainrelay.registry.scoring.fingerprint import sketch
from trainrelay.registry.scoring.same_rows import Fingerprint
from trainrelay.reproducibility.seeding import reseed
from trainrelay.runs.context import RunContext
from trainrelay.store.mlflow.registered_model import CHECKPOINT_TAG, RegisteredModel


class Scorer:
    def __init__(self, context: RunContext, model: RegisteredModel, version: int) -> None:
        """`version` is the challenger, and `context` is its run's."""
        self.context, self.model, self.version = context, model, version

    @cached_property
    def reference(self) -> ReferenceModel:
        """Its model has no weights. It only shows what structure the objective expects."""
        checkpoint = self.context.outage_retry(self.model.tags, self.version).get(CHECKPOINT_TAG)
        return ReferenceModel(self.context.builder(stage_of(self.context, checkpoint)), None, 0)

    def monitor(self) -> dict[str, str] | None:
        if not self.context.recipe.data.val:
            return None
        return resolve_monitor(self.reference.builder, self.reference.objective)

    def score(self, rival: int | None) -> tuple[ScoredVersion, ScoredVersion | None]:
        """A fault of a version's own leaves it unscored. A fault of the data is raised."""
        challenger = self._fetched(self.version, challenges=True)
        if challenger.unscored:
            return challenger.contender(), None
        keep_sketch(self.context, self._sketch)
        champion = None if rival is None else self._fetched(rival, challenges=False)
        if (
            champion
            and not champion.unscored
            and not changes(challenger.metadata, champion.metadata)
        ):
            return self._compare(challenger, champion)
        self._measure([challenger], self.reference)
        return challenger.contender(), champion.contender() if champion else None

    @cached_property
    def _sketch(self) -> Fingerprint:
        return sketch(self.reference.builder)

    def _fetched(self, version: int, challenges: bool) -> "_Entrant":
        entrant = _Entrant(version)
        with entrant.at_fault():
            fetched = self.context.outage_retry(_fetch, self.model, version, challenges)
            entrant.metadata, entrant.files = fetched
        return entrant

    def _compare(
        self, challenger: "_Entrant", champion: "_Entrant"
    ) -> tuple[ScoredVersion, ScoredVersion]:
        wider = challenger.open_axes() > champion.open_axes()
        other_tensors = None
        with champion.at_fault():
            data = ChampionData(self.context, self.reference, champion.metadata)
        if not champion.unscored:
            other_tensors = data.other_tensors(self._sketch, sizes_may_differ=wider)
        if champion.unscored or other_tensors:
            self._measure([challenger], self.reference)
            return challenger.contender(), replace(
                champion.contender(), other_tensors=other_tensors
            )
        self._measure([challenger, champion], self.reference)
        whole = challenger.contender()
        if challenger.unscored or not (wider and champion.met_other_shape):
            return whole, champion.contender()
        # The champion's callers send only what it takes, so that is what both are compared on.
        reference = max([self.reference, *data.subjects()], key=champion.rows_taken)
        if not champion.rows_taken(reference):
            champion.unscored = "no row of data.val has the shape that it takes"
            return whole, champion.contender()
        champion.unscored = None
        self._measure([challenger, champion], reference, champion.taken)
        shared = {} if challenger.unscored else challenger.figures
        return whole, replace(champion.contender(), challenger_figures=shared)

    def _measure(
        self,
        entrants: Sequence["_Entrant"],
        reference: ReferenceModel,
        groups: Callable[[ReferenceModel], Iterator[list[Row]]] = ReferenceModel.groups,
    ) -> None:
        recipe = reference.builder.recipe
        try:
            provider = runtime.choose_provider(reference.settings.provider)
        except CannotShip as refusal:
            raise UsageError(f"{refusal.problem}. {refusal.advice}") from None
        batched = all(any(BATCH in shape for shape in each.shapes()) for each in entrants)
        reference.data.batch_size = recipe.val_batch_size if batched else 1
        for entrant in entrants:
            entrant.start(reference.objective, provider)
        for number, rows in enumerate(groups(reference)):
            # Collated once, because collating may be random.
            batch = reference.batch(rows)
            reseed(recipe.seed, "validate", number)
            inputs = reference.inputs(batch)
            if number == 0:
                structure, one = reference.outputs(inputs), reference.inputs_of(rows[:1])
            for entrant in entrants:
                reseed(recipe.seed, "score", number)
                entrant.add(tree.tensors(inputs), structure, tree.map_tensors(torch.clone, batch))
        for entrant in entrants:
            entrant.finish(tree.tensors(one))


class _Entrant:
    """A version while it is scored. It drops out at its first fault."""

    def __init__(self, version: int) -> None:
        self.version = version
        self.metadata: dict[str, Any] = {}
        self.files: list[Path] = []
        self.figures: dict[str, float | None] = {}
        self.unscored: str | None = None
        self.met_other_shape = False

    def contender(self) -> ScoredVersion:
        return ScoredVersion(self.version, self.metadata, self.figures, self.unscored)

    def shapes(self) -> list[list[int | str]]:
        return [spec["shape"] for spec in self.metadata["signature"]["inputs"]]

    def open_axes(self) -> int:
        """How many axes of its inputs may have any size, beside the batch's."""
        sizes = [size for shape in self.shapes() for size in shape]
        return sum(isinstance(size, str) and size != BATCH for size in sizes)

    def takes(self, inputs: Sequence[torch.Tensor]) -> bool:
        return all(
            isinstance(size, str) or size == given
            for shape, tensor in zip(self.shapes(), inputs, strict=False)
            for size, given in zip(shape, tensor.shape, strict=False)
        )

    def taken(self, reference: ReferenceModel) -> Iterator[list[Row]]:
        """As `ReferenceModel.groups`, with only the rows that fit its signature."""
        for rows in reference.groups():
            if own := [row for row in rows if self.takes(tree.tensors(reference.inputs_of([row])))]:
                yield own

    def rows_taken(self, reference: ReferenceModel) -> int:
        return unless_it_fails(lambda: sum(map(len, self.taken(reference)))) or 0

    @contextmanager
    def at_fault(self) -> Iterator[None]:
        try:
            yield
        except Outage:
            raise
        except Exception as error:
            self.unscored = str(error) if isinstance(error, TrainrelayError) else last_line(error)

    def start(self, objective: Any, provider: str) -> None:
        # An objective may hand out the same metrics every time.
        self.scores = Scores(objective, copy.deepcopy(objective.metrics()), torch.device("cpu"))
        names = [spec["name"] for spec in self.metadata["signature"]["inputs"]]
        with self.at_fault():
            self.run = runtime.onnx_runner(self.files[0], names, provider)

    def add(self, inputs: Sequence[torch.Tensor], structure: Any, batch: Any) -> None:
        self.met_other_shape |= not self.takes(inputs)
        if not self.unscored:
            with self.at_fault():
                self.scores.add(tree.with_tensors(structure, self.run(inputs)), batch)

    def finish(self, one_row: Sequence[torch.Tensor]) -> None:
        if not self.unscored:
            with self.at_fault():
                metrics = self.scores.compute()
                own = {
                    "latency_ms": runtime.latency_ms(lambda: self.run(one_row)),
                    "size_mb": sum(file.stat().st_size for file in self.files) / 1e6,
                }
                self.figures = finite(metrics | own)


def _fetch(
    model: RegisteredModel, version: int, challenges: bool
) -> tuple[dict[str, Any], list[Path]]:
    """A version's metadata, and its ONNX file followed by any external data, all verified."""
    files = open_version(model, version)
    fetched = dict(files.metadata), files.onnx_files()
    if challenges:
        files.verify(leaving_out=[WEIGHTS])  # serving does not need them, and they are large
    return fetched
