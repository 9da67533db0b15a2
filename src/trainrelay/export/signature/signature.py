"""The names, types and shapes that a file takes and gives, worked out from the data."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainrelay import tree
from trainrelay.errors import suggestion
from trainrelay.export.errors import CannotShip
from trainrelay.export.gate import compare
from trainrelay.export.reference_model import ReferenceModel, Row
from trainrelay.export.signature.data_stats import ExtremeRows, SizeRanges
from trainrelay.export.signature.interface import FlatInterface, Inputs, as_array

BATCH = "batch"
ONLY_ONE = "If the model can serve only one sample at a time, set export.batch_size: 1"

Axes = list[dict[int, str]]
"""For each tensor, the names of its dynamic axes."""

_FIRST_ROWS = 64


class Signature:
    """Starts from the first rows. The gate shows it the rest, which may add dynamic axes."""

    def __init__(self, reference: ReferenceModel) -> None:
        self.reference, self.batched = reference, reference.settings.batch_size is None
        limit = min(_FIRST_ROWS, reference.settings.max_rows or _FIRST_ROWS)
        self.rows = [row for group in reference.groups(limit) for row in group]
        first = reference.inputs_of(self.rows[:1])
        self._single = SizeRanges(tree.tensors(first))
        self.extremes = ExtremeRows()
        for row in self.rows:
            self.see(row)
        self._batch_inputs: set[tuple[int, int]] = set()
        self._batch_outputs: set[tuple[int, int]] = set()
        self._grown: set[tuple[int, int]] = set()
        self.open_outputs: set[tuple[int, int]] = set()
        """Axes whose size the values of an input decide, even if the data never shows it."""
        if self.batched:
            self._find_batch_axes()
        example = self.example()
        outputs = reference.outputs(example)
        self.served = FlatInterface(reference.model, example, outputs, reference.settings)
        self.output_sizes = SizeRanges(tree.tensors(outputs))
        self.named = self._named_axes()
        self.typical = self._typical_scales()

    def see(self, row: Row) -> Inputs:
        """Take note of a row, and return its inputs as a batch of one."""
        inputs = self.reference.inputs_of([row])
        tensors = self._checked(inputs, f"row {row.number}", "Every row needs the same inputs")
        self._single.see(tensors)
        self.extremes.see(row, tensors)
        return inputs

    def see_batch(self, inputs: Inputs) -> None:
        """A collate function may give a batch sizes that no row has alone."""
        for index, tensor in enumerate(self._checked(inputs, "a batch", ONLY_ONE)):
            sizes = zip(tensor.shape, self._single.ranges[index], strict=True)
            self._grown |= {
                (index, axis) for axis, (size, (low, _)) in enumerate(sizes) if size != low
            }

    def example(self) -> Inputs:
        """What to trace with: padded if the data ever is, and with each dynamic axis above 1."""
        return self.reference.inputs_of(self.extremes.longest_and_shortest()[: 1 + self.batched])

    def unpadded(self) -> Inputs:
        """The longest row, which leaves no mask empty when it is cut short."""
        return self.reference.inputs_of(self._longest() * (1 + self.batched))

    def one_row(self) -> Inputs:
        """What latency is measured on: the first row, unless the model cannot take it alone."""
        try:
            self.reference.outputs(inputs := self.reference.inputs_of(self.rows[:1]))
        except Exception:
            return self.reference.inputs_of(self._longest())
        return inputs

    def input_axes(self) -> Axes:
        dynamic = self._single.varying() | self._grown | self._batch_inputs
        axes = _axes(self.served.inputs, dynamic, self._batch_inputs)
        return [found | named for found, named in zip(axes, self.named, strict=True)]

    def named_only(self) -> dict[str, list[tuple[int, int]]]:
        """The axes of each name in `export.dynamic` that has one which the data does not vary."""
        axes: dict[str, list[tuple[int, int]]] = {}
        for index, named in enumerate(self.named):
            for axis, name in named.items():
                axes.setdefault(name, []).append((index, axis))
        varied = self._single.varying() | self._grown
        return {name: pairs for name, pairs in axes.items() if not varied.issuperset(pairs)}

    def varying_together(self) -> list[list[tuple[int, int]]]:
        return self._single.varying_together()

    def range_in_data(self, index: int, axis: int) -> tuple[int, int]:
        return self._single.ranges[index][axis]

    def output_axes(self) -> Axes:
        dynamic = self.output_sizes.varying() | self._batch_outputs | self.open_outputs
        return _axes(self.served.outputs, dynamic, self._batch_outputs)

    def batch_axis(self, output: int) -> int | None:
        return min((axis for index, axis in self._batch_outputs if index == output), default=None)

    def as_json(self) -> dict[str, Any]:
        return {
            "inputs": _described(self.served.inputs, self._single, self.input_axes()),
            "outputs": _described(self.served.outputs, self.output_sizes, self.output_axes()),
        }

    def _longest(self) -> list[Row]:
        return self.extremes.longest_and_shortest()[:1]

    def _checked(self, inputs: Inputs, what: str, advice: str) -> list[Tensor]:
        tensors = tree.tensors(inputs)
        if not self._single.fits(tensors):
            found = ", ".join(f"{each.dtype}{list(each.shape)}" for each in tensors)
            raise CannotShip(
                f"the inputs of {what} ({found}) differ in number, type or rank from those of the "
                "first row alone",
                advice,
            )
        return tensors

    def _find_batch_axes(self) -> None:
        """Wherever they are: those whose size follows the number of copies of one row."""
        try:
            inputs = [self.reference.inputs_of(self._longest() * count) for count in (2, 3)]
            for each in inputs:
                self.see_batch(each)
            outputs = [self.reference.outputs(each) for each in inputs]
        except CannotShip:
            raise
        except Exception as error:
            problem = f"the PyTorch model fails on a small batch: {type(error).__name__}: {error}"
            raise CannotShip(problem, ONLY_ONE) from error
        if len(tree.tensors(outputs[0])) != len(tree.tensors(outputs[1])):
            raise CannotShip(
                "the number of the model's outputs depends on the batch size", ONLY_ONE
            )
        self._batch_inputs, self._batch_outputs = _two_then_three(inputs), _two_then_three(outputs)

    def _named_axes(self) -> Axes:
        names, builder = self.served.inputs, self.reference.builder
        named: Axes = [{} for _ in names]
        for name, axes in self.reference.settings.dynamic.items():
            if name not in names:
                problem = f": the model has no input {name}{suggestion(name, names)}"
                raise builder.error(("export", "dynamic", name), problem)
            rank = len(self._single.ranges[names.index(name)])
            if not all(-rank <= axis < rank for axis in axes):
                raise builder.error(("export", "dynamic", name), f": {name} has only {rank} axes")
            index = names.index(name)
            # Consumers find the batch axis by its name.
            named[index] = {
                axis % rank: label
                for axis, label in axes.items()
                if (index, axis % rank) not in self._batch_inputs
            }
        return named

    def _typical_scales(self) -> list[float]:
        size = self.reference.data.batch_size
        groups = [self.rows[start : start + size] for start in range(0, len(self.rows), size)][:8]
        passes = [tree.tensors(self.reference.outputs(self.reference.inputs_of(g))) for g in groups]
        return [
            compare.typical_scale(
                [as_array(each[index]) for each in passes if index < len(each)],
                self.batch_axis(index),
            )
            for index in range(len(self.served.outputs))
        ]


def _two_then_three(pair: Sequence[Any]) -> set[tuple[int, int]]:
    return {
        (index, axis)
        for index, (two, three) in enumerate(zip(*map(tree.tensors, pair), strict=True))
        for axis, sizes in enumerate(zip(two.shape, three.shape, strict=False))
        if sizes == (2, 3)
    }


def _axes(names: list[str], dynamic: set[tuple[int, int]], batch: set[tuple[int, int]]) -> Axes:
    axes: Axes = [{} for _ in names]
    for index, axis in sorted(dynamic):
        axes[index][axis] = BATCH if (index, axis) in batch else f"{names[index]}_{axis}"
    return axes


def _described(names: list[str], sizes: SizeRanges, axes: Axes) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": str(dtype).removeprefix("torch."),
            "shape": [dynamic.get(axis, low) for axis, (low, _) in enumerate(ranges)],
        }
        for name, dtype, ranges, dynamic in zip(
            names, sizes.dtypes, sizes.ranges, axes, strict=True
        )
    ]
