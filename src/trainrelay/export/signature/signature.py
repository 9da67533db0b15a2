"""The names, types and shapes that a file takes and gives, worked out from the data."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from trainrelay import tree
from trainrelay.artifact.schema import BATCH, TensorInfo, TensorSignature
from trainrelay.errors import suggestion
from trainrelay.export.errors import CannotShip
from trainrelay.export.reference_model import Inputs, ReferenceModel, Row
from trainrelay.export.signature.data_stats import Axis, ExtremeRows, Shapes, SizeRanges
from trainrelay.export.signature.interface import FlatInterface

UNBATCHED_ADVICE = "If the model can serve only one sample at a time, set export.batch_size: 1"

DynamicAxes = list[dict[int, str]]
"""For each tensor, the names of its dynamic axes."""

_FIRST_ROWS = 64


class TensorNames(Protocol):
    @property
    def inputs(self) -> list[str]: ...
    @property
    def outputs(self) -> list[str]: ...
    @property
    def returns(self) -> str: ...


class FileSignature(Protocol):
    """What a format needs to know to write a file."""

    reference: ReferenceModel

    @property
    def interface(self) -> TensorNames: ...
    def input_axes(self) -> DynamicAxes: ...
    def output_axes(self) -> DynamicAxes: ...
    def as_json(self) -> TensorSignature: ...


class Signature:
    """It starts from the first rows. The gate shows it the rest, which may add dynamic axes."""

    def __init__(self, reference: ReferenceModel) -> None:
        self.reference, self.batched = reference, reference.settings.batch_size is None
        limit = min(_FIRST_ROWS, reference.settings.max_rows or _FIRST_ROWS)
        self.first_rows = [row for group in reference.groups(limit) for row in group]
        first = reference.inputs_of(self.first_rows[:1])
        self.row_sizes = SizeRanges(tree.tensors(first))
        self.extremes = ExtremeRows()
        for row in self.first_rows:
            self.observe_row(row)
        self._batch_inputs: set[Axis] = set()
        self._batch_outputs: set[Axis] = set()
        self._padded_axes: set[Axis] = set()
        self.open_outputs: set[Axis] = set()
        """The axes whose size the values of an input decide, even if the data never shows it."""
        if self.batched:
            self._find_batch_axes()
        example = self.example()
        outputs = reference.outputs(example)
        self.interface = FlatInterface(reference.model, example, outputs, reference.settings)
        self.output_sizes = SizeRanges(tree.tensors(outputs))
        self._named = self._named_axes()

    def observe_row(self, row: Row) -> Shapes:
        """Take note of a row, and return the shapes of its inputs in a batch of one."""
        tensors = tree.tensors(self.reference.inputs_of([row]))
        self._check_structure(tensors, f"row {row.number}", "Every row needs the same inputs")
        self.row_sizes.update(tensors)
        self.extremes.update(row, tensors)
        return tuple(tuple(each.shape) for each in tensors)

    def observe_batch(self, tensors: Sequence[Tensor]) -> None:
        """A collate function may give a batch sizes that no row has alone."""
        self._check_structure(tensors, "a batch", UNBATCHED_ADVICE)
        for index, tensor in enumerate(tensors):
            sizes = zip(tensor.shape, self.row_sizes.ranges[index], strict=True)
            self._padded_axes |= {
                (index, axis) for axis, (size, (low, _)) in enumerate(sizes) if size != low
            }

    def example(self) -> Inputs:
        """What to trace with: padded if the data ever is, and with each dynamic axis above 1."""
        return self.reference.inputs_of(self.extremes.longest_and_shortest()[: 1 + self.batched])

    def longest_row(self, copies: int) -> Inputs:
        """A batch without padding, so that no mask is empty when it is cut short."""
        return self.reference.inputs_of(self.extremes.longest_and_shortest()[:1] * copies)

    def input_axes(self) -> DynamicAxes:
        dynamic = self.row_sizes.varying() | self._padded_axes | self._batch_inputs
        axes = _name_axes(self.interface.inputs, dynamic, self._batch_inputs)
        return [found | named for found, named in zip(axes, self._named, strict=True)]

    def unvaried_named_axes(self) -> dict[str, list[Axis]]:
        """The axes of each name in `export.dynamic` that has one which the data does not vary."""
        axes: dict[str, list[Axis]] = {}
        for index, named in enumerate(self._named):
            for axis, name in named.items():
                axes.setdefault(name, []).append((index, axis))
        varied = self.row_sizes.varying() | self._padded_axes
        return {name: pairs for name, pairs in axes.items() if not varied.issuperset(pairs)}

    def output_axes(self) -> DynamicAxes:
        dynamic = self.output_sizes.varying() | self._batch_outputs | self.open_outputs
        return _name_axes(self.interface.outputs, dynamic, self._batch_outputs)

    def batch_axis(self, output: int) -> int | None:
        return min((axis for index, axis in self._batch_outputs if index == output), default=None)

    def as_json(self) -> TensorSignature:
        return {
            "inputs": _describe(self.interface.inputs, self.row_sizes, self.input_axes()),
            "outputs": _describe(self.interface.outputs, self.output_sizes, self.output_axes()),
        }

    def _check_structure(self, tensors: Sequence[Tensor], what: str, advice: str) -> None:
        if not self.row_sizes.fits(tensors):
            found = ", ".join(f"{each.dtype}{list(each.shape)}" for each in tensors)
            problem = f"the inputs of {what} ({found}) differ in number, type or rank"
            raise CannotShip(f"{problem} from those of the first row alone", advice)

    def _find_batch_axes(self) -> None:
        """A batch axis may be anywhere. Its size follows the number of copies of one row."""
        try:
            inputs = [self.longest_row(count) for count in (2, 3)]
            for each in inputs:
                self.observe_batch(tree.tensors(each))
            outputs = [self.reference.outputs(each) for each in inputs]
        except CannotShip:
            raise
        except Exception as error:
            problem = f"the PyTorch model fails on a small batch: {type(error).__name__}: {error}"
            raise CannotShip(problem, UNBATCHED_ADVICE) from error
        if len(tree.tensors(outputs[0])) != len(tree.tensors(outputs[1])):
            problem = "the number of the model's outputs depends on the batch size"
            raise CannotShip(problem, UNBATCHED_ADVICE)
        self._batch_inputs, self._batch_outputs = _batch_axes(inputs), _batch_axes(outputs)

    def _named_axes(self) -> DynamicAxes:
        names, builder = self.interface.inputs, self.reference.builder
        named: DynamicAxes = [{} for _ in names]
        for name, axes in self.reference.settings.dynamic.items():
            if name not in names:
                problem = f": the model has no input {name}{suggestion(name, names)}"
                raise builder.error(("export", "dynamic", name), problem)
            index = names.index(name)
            rank = len(self.row_sizes.ranges[index])
            if not all(-rank <= axis < rank for axis in axes):
                raise builder.error(("export", "dynamic", name), f": {name} has only {rank} axes")
            # Consumers find the batch axis by its name.
            named[index] = {
                axis % rank: label
                for axis, label in axes.items()
                if (index, axis % rank) not in self._batch_inputs
            }
        return named


def _batch_axes(pair: Sequence[Any]) -> set[Axis]:
    """`pair` is a batch of two and a batch of three."""
    return {
        (index, axis)
        for index, (two, three) in enumerate(zip(*map(tree.tensors, pair), strict=True))
        for axis, sizes in enumerate(zip(two.shape, three.shape, strict=False))
        if sizes == (2, 3)
    }


def _name_axes(names: list[str], dynamic: set[Axis], batch: set[Axis]) -> DynamicAxes:
    axes: DynamicAxes = [{} for _ in names]
    for index, axis in sorted(dynamic):
        axes[index][axis] = BATCH if (index, axis) in batch else f"{names[index]}_{axis}"
    return axes


def _describe(names: list[str], sizes: SizeRanges, axes: DynamicAxes) -> list[TensorInfo]:
    infos = []
    for name, dtype, ranges, dynamic in zip(names, sizes.dtypes, sizes.ranges, axes, strict=True):
        shape: list[int | str] = [dynamic.get(axis, low) for axis, (low, _) in enumerate(ranges)]
        infos.append(TensorInfo(name=name, dtype=str(dtype).removeprefix("torch."), shape=shape))
    return infos
