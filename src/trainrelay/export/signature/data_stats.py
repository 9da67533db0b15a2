"""Which axes of the data vary, and which rows are unusual."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from trainrelay.export.reference_model import Row

Axis = tuple[int, int]
"""The index of a tensor in a list, and one of that tensor's axes."""
Shapes = tuple[tuple[int, ...], ...]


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
