"""Scores the ONNX files of two versions side by side, in one pass over the validation data."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trainrelay import tree
from trainrelay.checkpoint.manifest import finite
from trainrelay.download import file_sha256
from trainrelay.errors import Damaged, NewerFormat, Outage, TrainrelayError, UsageError
from trainrelay.export import runtime
from trainrelay.export.gate import last_line
from trainrelay.export.served import Unservable
from trainrelay.export.subject import Subject
from trainrelay.registry.decision import Contender, changes
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import METADATA, REPORT
from trainrelay.seeding import reseed
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.mlflow_model import CHECKPOINT_TAG, Model
from trainrelay.training.evaluation import Scores
from trainrelay.training.monitor import monitored


class Scorer:
    def __init__(self, context: RunContext, model: Model) -> None:
        self.context, self.model = context, model

    @cached_property
    def subject(self) -> Subject:
        """Its model has no weights. It only shows what structure the objective expects."""
        return Subject(self.context.builder(), None, 0)

    def monitor(self) -> dict[str, str] | None:
        return monitored(self.subject.builder) if self.context.recipe.data.val else None

    def score(self, version: int, holder: int | None) -> tuple[Contender, Contender | None]:
        """A fault of a version's own leaves it unscored. A fault of the data is raised."""
        challenger = self._fetched(version)
        if challenger.unscored:
            return challenger.contender(), None
        champion = None if holder is None else self._fetched(holder)
        entrants = [challenger]
        if (
            champion
            and not champion.unscored
            and not changes(challenger.metadata, champion.metadata)
        ):
            entrants.append(champion)
        self._measure(entrants)
        return challenger.contender(), champion.contender() if champion else None

    def _fetched(self, version: int) -> "_Entrant":
        entrant = _Entrant(version)
        with entrant.at_fault():
            entrant.metadata, entrant.files = self.context.patience(_fetch, self.model, version)
        return entrant

    def _measure(self, entrants: Sequence["_Entrant"]) -> None:
        subject, recipe = self.subject, self.context.recipe
        try:
            provider = runtime.choose_provider(subject.settings.provider)
        except Unservable as refusal:
            raise UsageError(f"{refusal.problem}. {refusal.advice}") from None
        specs = entrants[0].metadata["signature"]["inputs"]
        batched = any("batch" in spec["shape"] for spec in specs)
        subject.data.size = recipe.val_batch_size if batched else 1
        for entrant in entrants:
            entrant.start(subject.objective, provider)
        for number, rows in enumerate(subject.groups()):
            # Collated once, because collating may be random.
            batch = subject.batch(rows)
            reseed(recipe.seed, "validate", number)
            inputs = subject.inputs(batch)
            if number == 0:
                structure, one = subject.outputs(inputs), subject.inputs_of(rows[:1])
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

    def contender(self) -> Contender:
        return Contender(self.version, self.metadata, self.figures, self.unscored)

    @contextmanager
    def at_fault(self) -> Iterator[None]:
        try:
            yield
        except Outage:
            raise
        except Exception as error:
            self.unscored = str(error) if isinstance(error, TrainrelayError) else last_line(error)

    def start(self, objective: Any, provider: str) -> None:
        self.scores = Scores(objective, torch.device("cpu"))
        # An objective may hand out the same metrics every time.
        self.scores.metrics = copy.deepcopy(self.scores.metrics)
        names = [spec["name"] for spec in self.metadata["signature"]["inputs"]]
        with self.at_fault():
            self.run = runtime.onnx_runner(self.files[0], names, provider)

    def add(self, inputs: Sequence[torch.Tensor], structure: Any, batch: Any) -> None:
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


def _fetch(model: Model, version: int) -> tuple[dict[str, Any], list[Path]]:
    """A version's metadata, and its ONNX file followed by any external data, all verified."""
    # Asked first: another tool's files may lie where this machine cannot reach.
    if CHECKPOINT_TAG not in model.tags(version):
        raise UsageError("it was not registered by trainrelay")
    files = model.files(version)
    gone = isinstance(files, LocalFiles) and not files.root.is_dir()
    if gone or REPORT not in (present := files.list("")):
        raise Damaged(f"its files are gone, or are not mounted here (there is no {REPORT})")
    try:
        digests: dict[str, str] = json.loads(files.get(REPORT) or "")["files"]
    except (ValueError, KeyError):
        raise Damaged(f"its {REPORT} cannot be read") from None

    def verified(name: str) -> Path:
        if name not in present:
            raise Damaged(f"its {name} is missing")
        if file_sha256(file := files.local(name)) != digests.get(name):
            raise Damaged(f"its {name} is not the file that was validated")
        return file

    metadata = json.loads(verified(METADATA).read_bytes())
    if metadata["metadata_version"] > 1:
        raise NewerFormat("a newer trainrelay made it")
    graph = metadata["file"]
    return metadata, [verified(name) for name in (graph, f"{graph}.data") if name in digests]
