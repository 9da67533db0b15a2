"""Which axes of the data vary, which rows are unusual, and inputs of sizes that it lacks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainrelay import tree
from trainrelay.export.reference_model import Inputs, Row

Axis = tuple[int, int]
"""The index of a tensor in a list, and one of that tensor's axes."""
Shapes = tuple[tuple[int, ...], ...]

# Attention grows with the square of a length, so only small inputs are made much longer.
_FAR_SIZE, _FAR_BYTES, _MAX_BYTES = 1024, 1 << 20, 32 << 20


class SizeRanges:
    """The smallest and largest size seen on each axis of each of a list of tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.dtypes = [each.dtype for each in tensors]
        self.ranges = [[(size, size) for size in each.shape] for each in tensors]
        self._histories: dict[Axis, int] = {}

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        expected = zip(self.dtypes, map(len, self.ranges), strict=True)
        return [(each.dtype, each.ndim) for each in tensors] == list(expected)

    def update(self, tensors: Sequence[Tensor]) -> None:
        for index, (ranges, tensor) in enumerate(zip(self.ranges, tensors, strict=False)):
            if len(ranges) == tensor.ndim:
                pairs = zip(ranges, tensor.shape, strict=True)
                ranges[:] = [(min(low, size), max(high, size)) for (low, high), size in pairs]
                for axis, size in enumerate(tensor.shape):
                    self._histories[index, axis] = hash((self._histories.get((index, axis)), size))

    def varying(self) -> set[Axis]:
        return {
            (index, axis)
            for index, ranges in enumerate(self.ranges)
            for axis, (low, high) in enumerate(ranges)
            if low != high
        }

    def varying_together(self) -> list[list[Axis]]:
        """The varying axes, in groups that have always had one size, such as tokens and a mask."""
        groups: dict[int, list[Axis]] = {}
        for axis in sorted(self.varying()):
            groups.setdefault(self._histories[axis], []).append(axis)
        return list(groups.values())


class ExtremeRows:
    """For each of a few measures, the row with the least and the row with the most."""

    def __init__(self) -> None:
        self._records: dict[tuple[Any, ...], tuple[float, Row]] = {}

    def update(self, row: Row, tensors: Sequence[Tensor]) -> None:
        for name, value in _measures(tensors):
            for sign in (1, -1):
                record = self._records.get((name, sign))
                if record is None or sign * value > record[0]:
                    self._records[name, sign] = sign * value, row

    def rows(self) -> list[Row]:
        return list({row.number: row for _, row in self._records.values()}.values())

    def longest_and_shortest(self) -> list[Row]:
        return [self._records["size", sign][1] for sign in (1, -1)]


def _measures(tensors: Sequence[Tensor]) -> Iterator[tuple[Any, float]]:
    yield "size", sum(each.numel() for each in tensors)
    for index, tensor in enumerate(tensors):
        yield from (((index, axis), size) for axis, size in enumerate(tensor.shape))
        if tensor.numel():
            values = (tensor.abs() if tensor.is_complex() else tensor).float().numpy(force=True)
            yield (index, "min"), float(values.min())
            yield (index, "max"), float(values.max())
            yield (index, "mean"), float(values.mean())
            yield (index, "zeros"), float((values == 0).mean())


def sizes_beyond(low: int, high: int, inputs: Inputs) -> list[int]:
    """Sizes outside `low` to `high`. Halves and doubles suit a model that takes only multiples."""
    size = sum(each.nbytes for each in tree.tensors(inputs))
    sizes = {1 if low <= 8 else low // 2, low - 1, high + 1}
    if low == high:
        sizes |= {low // 2, high * 3 // 2}
    if low == high or 2 * size <= _MAX_BYTES:
        sizes.add(2 * high)
    if 4 * high <= _FAR_SIZE and 4 * size <= _FAR_BYTES:
        sizes.add(4 * high)
    return sorted(each for each in sizes if each > 0 and not low <= each <= high)


def resized(inputs: Inputs, axes: Sequence[Axis], low: int, high: int) -> Iterator[Inputs]:
    """`inputs` cut short or repeated on `axes`. In the data, the first spans `low` to `high`."""
    original, generator = tree.tensors(inputs), torch.Generator().manual_seed(0)
    if not all(original[index].shape[axis] for index, axis in axes):
        return
    for size in sizes_beyond(low, high, inputs):
        tensors, first = list(original), original[axes[0][0]].shape[axes[0][1]]
        for index, axis in axes:
            own = original[index].shape[axis]
            tensor = tensors[index].index_select(axis, torch.arange(own * size // first or 1) % own)
            if size > first and tensor.is_floating_point():
                # Exact repeats would tie in every sort, and two runtimes break ties differently.
                added = tensor.narrow(axis, own, tensor.shape[axis] - own)
                added *= 1 - 0.1 * torch.rand(added.shape, generator=generator)
            tensors[index] = tensor
        yield tree.with_tensors(inputs, tensors)
