"""A loaded version: rows in, and a prediction or an error out for each of them."""

import sys
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.processor_runtime import (
    Arrays,
    Prediction,
    Processor,
    ProcessorError,
    RawRow,
    RowError,
)
from trainrelay.artifact.providers import NeedsCuda, fall_back_to_cpu
from trainrelay.artifact.runner import CPU, OnnxRunner, ProviderUnavailable
from trainrelay.artifact.schema import BATCH
from trainrelay.errors import TrainrelayError, headline
from trainrelay.serving.tensors import TensorRows

Answer = Prediction | RowError

VERSION_FAULT = "processor"
"""The kind of a `RowError` that another row would not avoid, so that no client is to blame."""

_LARGEST_BATCH = 32
_NOT_THE_ROWS_FAULT = ProcessorError, ImportError, NameError, MemoryError


class VersionPredictor:
    """A processor need not be thread-safe, so only one thread at a time may call `predict`."""

    def __init__(self, version: int, artifact: ModelArtifact, spin: bool = False) -> None:
        self.version, self.metadata, self.signature = version, artifact.metadata, artifact.signature
        self.takes_tensors = not artifact.has_processor
        self.generates = "generation" in self.metadata
        self.run = _open_runner(artifact, spin)
        if self.takes_tensors:
            rows = TensorRows(self.signature)
            self.processor, self.is_batched = Processor(rows), rows.is_batched
        else:
            self.processor = _load_processor(artifact)
            self.is_batched = any(BATCH in each["shape"] for each in self.signature["inputs"])
        self.fields = self.processor.fields

    def batch_size(self, wanted: int | None = None) -> int:
        """By default no more than the gate has run, since a larger batch may not fit in memory."""
        checked = self.metadata["checked_sizes"].get(BATCH, [_LARGEST_BATCH])[-1]
        if self.metadata.get("batch_dependent"):  # one client's rows would move another's answers
            checked = 1
        return (wanted or min(checked, _LARGEST_BATCH)) if self.is_batched else 1

    @property
    def bytes_field(self) -> str | None:
        """The field that a file fills, if a file alone makes a row."""
        names = [name for name, field in self.fields.items() if field.type == "bytes"]
        others = [field for name, field in self.fields.items() if name not in names]
        return names[0] if len(names) == 1 and all(each.optional for each in others) else None

    def read(self, row: Any) -> RawRow | RowError:
        try:
            typed = self.processor.read(row)
        except RowError as error:
            return error.with_traceback(None)
        except RecursionError:
            return RowError("row", None, "the row is nested too deeply")
        # Where every field is optional, a row of misspelt names would get an answer from nothing.
        if row and self.fields.keys().isdisjoint(row):
            return RowError("row", None, f"the row has none of the fields {', '.join(self.fields)}")
        return typed

    def predict(self, rows: Sequence[RawRow]) -> list[Answer]:
        """`rows` have been `read`. A batch that fails is halved until its bad rows stand alone."""
        if not rows:
            return []
        stage, outputs = "preprocess", []

        def run(inputs: Arrays) -> Arrays:
            nonlocal stage, outputs
            stage = "model"
            outputs = self.run(inputs)
            stage = VERSION_FAULT
            return outputs

        try:
            # It gets copies, because a row that it changes may have to be tried again.
            predictions = self.processor.predict(run, list(map(dict, rows)), self.signature)
            _check_finite(predictions, outputs)
            return [*predictions]
        except (Exception, SystemExit) as error:
            if len(rows) == 1:
                return [_row_error(error, stage, rows[0])]
        half = len(rows) // 2
        return self.predict(rows[:half]) + self.predict(rows[half:])

    def predict_tensors(self, inputs: Arrays) -> Answer:
        """Each output as nested lists, by its name."""
        try:
            outputs = self.run(inputs)
        except Exception as error:
            return RowError("model", None, f"the model fails on these inputs: {headline(error)}")
        specs = self.signature["outputs"]
        return {spec["name"]: each.tolist() for spec, each in zip(specs, outputs, strict=True)}


def _row_error(error: BaseException, stage: str, row: RawRow) -> RowError:
    if isinstance(error, RowError):
        return RowError(error.kind, error.field, error.message)
    cause = headline(error)
    if stage == VERSION_FAULT or isinstance(error, _NOT_THE_ROWS_FAULT):
        return RowError(VERSION_FAULT, None, f"the processor failed: {cause}")
    field = _field_at_fault(error, cause, row)
    who, what = "the model" if stage == "model" else stage, f"the field {field}" if field else "it"
    return RowError(stage, field, f"{who} fails on {what}: {cause}")


def _field_at_fault(error: BaseException, cause: str, row: RawRow) -> str | None:
    """An exception may name it as `field`, or quote its text, as in KeyError: 'gold'."""
    named = [name for name in row if name == getattr(error, "field", None)]
    quoted = [name for name, text in row.items() if isinstance(text, str) and repr(text) in cause]
    suspects = named or quoted or list(row)
    return suspects[0] if len(suspects) == 1 else None


def _check_finite(predictions: list[Prediction], outputs: Arrays) -> None:
    """The `argmax` of NaN is the first class, which would pass for an answer."""
    figures = (each.get(name, 0) for each in predictions for name in ("score", "value"))
    if None in figures and not all(np.isfinite(each).all() for each in outputs):
        raise RowError("model", None, "the model's output is not finite; is a number too large?")


def _open_runner(artifact: ModelArtifact, spin: bool) -> OnnxRunner:
    file, names = artifact.onnx_files()[0], [each["name"] for each in artifact.signature["inputs"]]
    try:
        return OnnxRunner(file, names, artifact.report["provider"], spin=spin)
    except ProviderUnavailable as error:
        try:
            fall_back_to_cpu(artifact.metadata, error.problem)
        except NeedsCuda as refusal:
            raise TrainrelayError(str(refusal)) from None
        return OnnxRunner(file, names, CPU, spin=spin)


def _load_processor(artifact: ModelArtifact) -> Processor:
    try:
        processor = artifact.load_processor()
    except ImportError as error:
        needed = ", ".join(artifact.metadata["processor"]["requirements"]) or "no package"
        raise TrainrelayError(f"{headline(error)}; its processor asks for {needed}") from None
    # Or an endpoint would keep the module of each night's version, with all that it holds.
    if (name := type(processor.instance).__module__).startswith("processor_"):
        weakref.finalize(processor, _forget_module, sys.modules[name])
    return processor


def _forget_module(module: ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]
