"""Runs a version's ONNX file on validation batches: on their tensors, or on their raw rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from trainrelay import tree
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.processor_runtime import Arrays, Prediction, Processor, RawRow
from trainrelay.artifact.runner import CUDA, OnnxRunner, latency_ms
from trainrelay.artifact.schema import BATCH
from trainrelay.checkpoint.format.manifest import finite
from trainrelay.errors import Outage, TrainrelayError
from trainrelay.evaluation.scores import Batch, Predictor, Scores
from trainrelay.export.errors import last_line
from trainrelay.registry.decision import ScoredVersion
from trainrelay.registry.scoring.batches import SharedBatch
from trainrelay.reproducibility.seeding import reseed

log = logging.getLogger(__name__)

Outputs = dict[str, torch.Tensor]
"""What a file gives, by name and in its signature's order."""
OutputReader = Callable[[Outputs, list[torch.Tensor], Batch], Any]
"""It gets a file's outputs and inputs, and returns the outputs as the objective expects them."""


@dataclass
class Contestant:
    """A version's files, and what is found out about it."""

    result: ScoredVersion
    artifact: ModelArtifact
    runner: OnnxRunner | None = None

    @cached_property
    def processor(self) -> Processor:
        return self.artifact.load_processor()

    @property
    def output_names(self) -> list[str]:
        return [each["name"] for each in self.artifact.signature["outputs"]]

    @property
    def shapes(self) -> list[list[int | str]]:
        return [each["shape"] for each in self.artifact.signature["inputs"]]

    @property
    def dynamic_axes(self) -> int:
        """How many axes of its inputs may have any size, beside the batch's."""
        return sum(isinstance(n, str) and n != BATCH for shape in self.shapes for n in shape)

    @property
    def size_mb(self) -> float:
        return sum(file.stat().st_size for file in self.artifact.onnx_files()) / 1e6

    def start(self, provider: str) -> OnnxRunner:
        if self.artifact.report["provider"] == CUDA != provider:
            log.warning("a version that was validated on CUDA is scored on the CPU")
        names = [each["name"] for each in self.artifact.signature["inputs"]]
        file = self.artifact.onnx_files()[0]
        self.runner = OnnxRunner(file, names, provider, torch.get_num_threads())
        return self.runner

    def predictions(self, outputs: Outputs, raw: Sequence[RawRow]) -> list[Prediction]:
        """Its processor gets copies, since it may write to them."""
        rows = list(map(self.processor.read, raw))
        if self.processor.drives_model:
            assert self.runner, "a version is started before it is asked"
            return self.processor.predict(self.runner, rows, self.artifact.signature)
        arrays = {name: tensor.numpy().copy() for name, tensor in outputs.items()}
        return self.processor.predictions(arrays, rows)


@contextmanager
def dropping_out(result: ScoredVersion) -> Iterator[None]:
    """An error in this block is the version's own fault, and leaves it unscored."""
    try:
        yield
    except Outage:
        raise
    except Exception as error:
        result.unscored = str(error) if isinstance(error, TrainrelayError) else last_line(error)


def as_structured(outputs: Outputs, inputs: list[torch.Tensor], batch: Batch) -> Any:
    return tree.with_tensors(batch.shared.structure, outputs.values())


class TensorPredictor(Predictor):
    """Feeds a version the data set's own tensors. It drops out at its first fault."""

    takes_raw_rows = False

    def __init__(self, version: Contestant, read: OutputReader, seed: int) -> None:
        self.version, self.result, self.read, self.seed = version, version.result, read, seed
        self.refused_rows = False
        """Whether it has met rows that it does not take."""

    def start(self, provider: str) -> None:
        with dropping_out(self.result):
            self.runner = self.version.start(provider)

    def takes(self, shared: SharedBatch) -> bool:
        return all(
            isinstance(size, str) or size == given
            for shape, tensor in zip(self.version.shapes, shared.tensors, strict=False)
            for size, given in zip(shape, tensor.shape, strict=False)
        )

    def predict(self, batch: Batch) -> Any:
        inputs = self._inputs(batch.shared)
        outputs = zip(self.version.output_names, self.runner(inputs), strict=True)
        named = {name: torch.from_numpy(array) for name, array in outputs}
        return self.read(named, list(map(torch.from_numpy, inputs)), batch)

    def score(self, batch: Batch, scores: Scores) -> None:
        if self.result.unscored:
            return
        reseed(self.seed, "score", batch.number)
        with dropping_out(self.result):
            super().score(batch, scores)
        self.refused_rows = bool(self.result.unscored) and not self.takes(batch.shared)

    def finish(self, scores: Scores, first_row: SharedBatch) -> None:
        if not self.result.unscored:
            with dropping_out(self.result):
                figures, inputs = scores.compute(), self._inputs(first_row)
                figures["latency_ms"] = latency_ms(lambda: self.runner(inputs))
                figures["size_mb"] = self.version.size_mb
                self.result.figures = finite(figures)

    def _inputs(self, shared: SharedBatch) -> Arrays:
        return [each.contiguous().numpy() for each in shared.tensors]


class RowPredictor(TensorPredictor):
    """Feeds a version the raw rows, through its own processor."""

    takes_raw_rows = True

    def start(self, provider: str) -> None:
        super().start(provider)
        with dropping_out(self.result):
            self.processor = self.version.processor

    def takes(self, shared: SharedBatch) -> bool:
        try:
            self._inputs(shared)
        except Exception:
            return False
        return True

    def _inputs(self, shared: SharedBatch) -> Arrays:
        rows = list(map(self.processor.read, shared.raw or ()))
        return self.processor.inputs(rows, self.version.artifact.signature)
