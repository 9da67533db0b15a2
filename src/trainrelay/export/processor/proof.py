"""Sends raw rows through a packaged processor, and raises `CannotShip` where it is not right."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trainrelay import tree
from trainrelay.artifact.processor_runtime import (
    Arrays,
    Prediction,
    RawRow,
    RowError,
    parse_fields,
    read_row,
)
from trainrelay.artifact.schema import TensorSignature
from trainrelay.data.raw_rows import RawRows, take
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.formats.base import Runner
from trainrelay.export.gate import compare
from trainrelay.export.gate.judge import Judge
from trainrelay.export.processor import differences
from trainrelay.export.processor.differences import InputDifference, batch_axis, row_of
from trainrelay.export.processor.isolated import IsolatedProcessor, ProcessorFailed
from trainrelay.export.processor.labels import LabelCheck
from trainrelay.export.reference_model import Inputs, ReferenceModel, Row, to_numpy

# It allows for arithmetic in another order or precision, and not for one grey level of 255.
_INPUT_TOLERANCE = 1e-3
# Each of the first rows also goes through the file alone. Later, one row of each batch does.
ROWS_ALONE = 32
_SMALLEST_BATCH = 3

SELF_CONTAINED = (
    "A processor is one file that imports neither torch, trainrelay nor your other files, and "
    "reads no variable. Pass it what it needs in processor.args and processor.files"
)
AS_TRAINING = (
    "Make preprocess do what the data set does, or have the data set call it, as $processor. The "
    "validation set must not augment at random, and its raw rows must be in its samples' order"
)
INDEPENDENT = (
    "Fit statistics in data.prepare and not on a batch, and mask any padding. If the model can "
    "serve only one row at a time, set export.batch_size: 1"
)


class RawRowProof(ABC):
    """What every proof of a processor does: it reads the raw rows, and names what fails."""

    labels: LabelCheck | None = None

    def __init__(
        self,
        reference: ReferenceModel,
        signature: TensorSignature,
        processor: IsolatedProcessor,
        is_batched: bool,
    ) -> None:
        self.reference, self.signature, self.processor = reference, signature, processor
        self.fields, self._is_batched = processor.fields, is_batched
        self.prediction_fields: list[str] | None = None
        """The keys that every prediction has had."""

    @abstractmethod
    def check(self, group: list[Row], rows: list[RawRow]) -> None:
        """The whole path, from a batch's raw rows to its predictions."""

    @abstractmethod
    def check_quickly(self, group: list[Row], rows: list[RawRow]) -> int:
        """Only the model's inputs. Returns their size in bytes."""

    def batches(self, raw: RawRows, limit: int | None) -> Iterator[tuple[list[Row], list[RawRow]]]:
        """Each validation batch's samples, with their raw rows as a server would read them."""
        fields, remaining = parse_fields(self.fields), iter(raw)
        for group in self._groups(limit):
            rows = []
            for sample, row in zip(group, take(remaining, len(group)), strict=True):
                try:
                    rows.append(read_row(row, fields))
                except RowError as error:
                    advice = "Make raw() give the processor's fields; a type with ? is optional"
                    raise CannotShip(f"in row {sample.number}, {error}", advice) from None
            yield group, rows

    def _groups(self, limit: int | None) -> Iterator[list[Row]]:
        """A server batches rows even where validation takes them one by one."""
        least, group = _SMALLEST_BATCH if self._is_batched else 1, []
        for more in self.reference.groups(limit):
            group += more
            if len(group) >= least:
                yield group
                group = []
        if group:
            yield group

    def note_fields(self, predictions: list[Prediction]) -> None:
        known = predictions[0] if self.prediction_fields is None else self.prediction_fields
        self.prediction_fields = [key for key in known if all(key in each for each in predictions)]

    def call(
        self, name: str, rows: Sequence[RawRow], first: int, call: Callable[..., Any], *args: Any
    ) -> list[Any]:
        try:
            return list(call(*args))
        except ProcessorFailed as error:
            raise self.failure(name, rows, first, error) from None

    def failure(
        self, name: str, rows: Sequence[RawRow], first: int, error: ProcessorFailed
    ) -> CannotShip:
        which = f"rows {first} to {first + len(rows) - 1}" if len(rows) > 1 else f"row {first}"
        is_isolation = "is served" in str(error) or "does not ship" in str(error)
        advice = SELF_CONTAINED if is_isolation else "Mend that in the processor"
        if name != "preprocess" and "KeyError" in str(error):
            names = [each["name"] for each in self.signature["outputs"]]
            advice += f". The model's outputs are named {', '.join(names)}"
        return CannotShip(f"{name} fails on {which}: {error}", advice)


class ProcessorProof(RawRowProof):
    """`run` is the file that has passed the gate."""

    def __init__(
        self, judge: Judge, run: Runner, processor: IsolatedProcessor, classes: Any
    ) -> None:
        signature = judge.signature
        super().__init__(judge.reference, signature.as_json(), processor, signature.batched)
        self.judge, self.run = judge, run
        self.input_tolerance = max(_INPUT_TOLERANCE, self.reference.settings.tolerance or 0)
        self.output_names = signature.interface.outputs
        if isinstance(classes, list):
            self.labels = LabelCheck(classes, self.output_names, self._predictions)

    def check(self, group: list[Row], rows: list[RawRow]) -> None:
        first = group[0].number
        arrays, alone, outputs = self.check_inputs(group, rows)
        outputs = outputs or self._run(arrays)
        predictions = self._postprocess(outputs, rows, first)
        if len(rows) > 1:
            shortest = min(range(len(rows)), key=lambda i: sum(each.size for each in alone[i]))
            for place in range(len(rows)):
                if first + place < ROWS_ALONE or place == shortest:
                    own = row_of(outputs, self.signature["outputs"], place)
                    self._check_alone(
                        first + place, rows[place], alone[place], own, predictions[place]
                    )
        if self.labels:
            self.labels.check(first, rows, outputs, predictions)
        self.note_fields(predictions)

    def check_quickly(self, group: list[Row], rows: list[RawRow]) -> int:
        return sum(each.nbytes for each in self.check_inputs(group, rows, with_rounding=False)[0])

    def check_inputs(
        self, group: list[Row], rows: list[RawRow], with_rounding: bool = True
    ) -> tuple[Arrays, list[Arrays], Arrays | None]:
        """The batch's inputs, those of each row alone, and the outputs if they were needed.

        The gate has compared the outputs for the data set's own tensors, so the model runs only
        where the inputs differ. Without `with_rounding`, it does not run for rounding either.
        """
        first, specs = group[0].number, self.signature["inputs"]
        alone = [self._preprocess([row], first + place) for place, row in enumerate(rows)]
        arrays = self._preprocess(rows, first) if len(rows) > 1 else alone[0]
        for place in range(len(rows)) if len(rows) > 1 else ():
            self._check_independent(first + place, alone[place], arrays, place, len(rows))
        inputs = self.reference.inputs_of(group)
        wanted = list(map(to_numpy, tree.tensors(inputs)))
        found = list(differences.input_differences(wanted, arrays, specs, self._input_scales))
        if not any(each.error > self.input_tolerance or with_rounding for each in found):
            return arrays, alone, None
        # Other padding is no mistake, if each row is right alone or only has another length.
        if any(each.error > self.input_tolerance for each in found):
            for sample, own in zip(group, alone, strict=True):
                if (wrong := self._difference_alone(sample, own)) and not wrong.may_be_padding:
                    raise self._other_input(sample.number, wrong)
        return arrays, alone, self._check_outputs(group, inputs, arrays, alone, found)

    def _check_independent(
        self, number: int, alone: Arrays, batch: Arrays, place: int, count: int
    ) -> None:
        specs = self.signature["inputs"]
        for array, spec in zip(batch, specs, strict=True):
            if (axis := batch_axis(spec)) is not None and array.shape[axis : axis + 1] != (count,):
                problem = f"gives {spec['name']} the shape {list(array.shape)} for {count} rows"
                raise CannotShip(f"preprocess {problem}, not {spec['shape']}", AS_TRAINING)
        own = row_of(batch, specs, place)
        for each in differences.input_differences(alone, own, specs, self._input_scales):
            if each.error > self.input_tolerance and not each.in_shape:
                raise CannotShip(
                    f"row {number} depends on the others in its batch: the input {each.name!r} has "
                    f"{each.got} in a batch, and {each.wanted} alone",
                    INDEPENDENT,
                )

    def _check_outputs(
        self,
        group: list[Row],
        inputs: Inputs,
        arrays: Arrays,
        alone: list[Arrays],
        found: list[InputDifference],
    ) -> Arrays:
        """The file's outputs, if they are PyTorch's on the data set's own tensors."""
        expected, suspects = self.reference.outputs(inputs), range(len(group))
        try:
            outputs = self._run(arrays)
        except CannotShip as refusal:
            effect = refusal.problem
        else:
            verdict = self.judge.verdict(inputs, expected, list(map(torch.from_numpy, outputs)))
            if verdict.wrong is None:
                return outputs
            output = verdict.differences[verdict.wrong]
            effect = f"the output {self.output_names[verdict.wrong]!r} {output.detail}"
            if output.row is not None and output.row < len(group):
                suspects = range(output.row - len(group), output.row)  # the worst row comes first
        for place in suspects:
            if wrong := self._difference_alone(group[place], alone[place]):
                raise self._other_input(group[place].number, wrong, effect)
        worst = max(found)
        raise self._other_input(group[worst.place].number, worst, effect)

    def _difference_alone(self, sample: Row, got: Arrays) -> InputDifference | None:
        wanted = list(map(to_numpy, tree.tensors(self.reference.inputs_of([sample]))))
        specs = self.signature["inputs"]
        found = differences.input_differences(wanted, got, specs, self._input_scales)
        return next((each for each in found if each.error > self.input_tolerance), None)

    def _other_input(self, number: int, found: InputDifference, effect: str = "") -> CannotShip:
        return CannotShip(
            f"in row {number}, the input {found.name!r} has {found.got} where the data set has "
            f"{found.wanted}{effect and f', so {effect}'}",
            AS_TRAINING,
        )

    def _check_alone(
        self, number: int, row: RawRow, inputs: Arrays, in_batch: Arrays, prediction: Prediction
    ) -> None:
        """A row's prediction must be the same without the rest of its batch."""
        tolerance = self.judge.tolerance
        try:
            outputs = self._run(inputs)
        except CannotShip as refusal:
            raise CannotShip(f"with row {number} alone, {refusal.problem}", INDEPENDENT) from None
        [alone] = self._postprocess(outputs, [row], number)
        if not (found := differences.prediction_difference(prediction, alone, tolerance)):
            return
        # Rounding may tip a tie. Then the outputs agree, and the batch's own give its prediction.
        moved = [
            spec["name"]
            for spec, one, other, scale in zip(
                self.signature["outputs"], outputs, in_batch, self.judge.typical_scales, strict=True
            )
            if batch_axis(spec) is not None
            and not differences.agree_but_for_padding(one, other, scale, 2 * tolerance)
        ]
        if moved:
            cause = f"the output {moved[0]!r} differs"
            own = zip(self.signature["inputs"], inputs, strict=True)
            cause += "".join(f"; alone, {s['name']} has the shape {list(a.shape)}" for s, a in own)
        else:
            [again] = self._postprocess(in_batch, [row], number)
            if not differences.prediction_difference(prediction, again, tolerance):
                return
            cause = f"postprocess reads the same {', '.join(self.output_names)} otherwise"
        problem = f"row {number} depends on the others in its batch: with them and alone, {found}"
        raise CannotShip(f"{problem} ({cause})", INDEPENDENT)

    def _preprocess(self, rows: list[RawRow], first: int) -> Arrays:
        name = "predict" if self.processor.drives_model else "preprocess"
        return self.call(name, rows, first, self.processor.inputs, rows, self.signature)

    def _postprocess(self, outputs: Arrays, rows: list[RawRow], first: int) -> list[Prediction]:
        return self.call("postprocess", rows, first, self._predictions, outputs, rows)

    def _predictions(self, outputs: Arrays, rows: list[RawRow]) -> list[Prediction]:
        return self.processor.predictions(dict(zip(self.output_names, outputs, strict=True)), rows)

    def _run(self, arrays: Arrays) -> Arrays:
        try:
            return list(map(to_numpy, self.run([torch.from_numpy(np.array(a)) for a in arrays])))
        except Exception as error:
            raise CannotShip(f"the model fails: {last_line(error)}", AS_TRAINING) from error

    @cached_property
    def _input_scales(self) -> list[float]:
        """The typical size of each input's values. A row near zero is measured against it."""
        rows = self.judge.signature.first_rows[:8]
        alone = [tree.tensors(self.reference.inputs_of([row])) for row in rows]
        return [
            compare.typical_scale([to_numpy(each[index]) for each in alone], None)
            for index in range(len(self.signature["inputs"]))
        ]
