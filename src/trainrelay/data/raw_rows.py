"""A data set's samples as a client would send them, in the order in which validation reads them."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Subset

from trainrelay.artifact.processor_runtime import RawRow
from trainrelay.data.loading import SeededSamples
from trainrelay.errors import DataError

ByIndex = Callable[[int], Any]


@dataclass(frozen=True)
class RawRows:
    """Row `n` is sample `n` of a pass. It is as the data set gave it, with all of its fields."""

    _read: Callable[[], Iterable[Any]]
    _raw: ByIndex | None
    truth: ByIndex | None
    """The target of a row in the user's units, if the data set has `truth`."""

    def __iter__(self) -> Iterator[RawRow]:
        return (_checked(row, number) for number, row in enumerate(self._read()))

    def __getitem__(self, number: int) -> RawRow:
        """A stream is read from its start up to that row."""
        if self._raw:
            return _checked(self._raw(number), number)
        return take(islice(self, number, None), 1)[0]


def find_raw_rows(samples: SeededSamples) -> RawRows | None:
    """None if the data set has no `raw`, or a stream has no `raw_rows`."""
    dataset = samples.dataset
    truth = _by_index(dataset, "truth")
    if samples.is_stream:
        read = _stream_of(dataset)
        return RawRows(read, None, truth) if read else None
    raw = _by_index(dataset, "raw")
    return RawRows(lambda: map(raw, range(len(dataset))), raw, truth) if raw else None


def take(rows: Iterator[RawRow], count: int) -> list[RawRow]:
    """The raw rows of the next `count` samples."""
    if len(taken := list(islice(rows, count))) < count:
        raise DataError("the data set's raw_rows() gives fewer rows than it has samples")
    return taken


def _checked(row: Any, number: int) -> RawRow:
    if not isinstance(row, Mapping):
        raise DataError(f"raw row {number} should be a dict of fields, not {type(row).__name__}")
    return dict(row)


def _by_index(dataset: Any, name: str) -> ByIndex | None:
    # The class is asked, because a subset may forward attributes without mapping their indices.
    if isinstance(dataset, Subset) and not hasattr(type(dataset), name):
        inner = _by_index(dataset.dataset, name)
        return inner and (lambda index: inner(int(dataset.indices[index])))
    if isinstance(dataset, ConcatDataset) and not hasattr(type(dataset), name):
        parts = [found for each in dataset.datasets if (found := _by_index(each, name))]
        starts = [0, *dataset.cumulative_sizes]

        def of_its_part(index: int) -> Any:
            part = bisect_right(starts, index) - 1
            return parts[part](index - starts[part])

        return of_its_part if len(parts) == len(dataset.datasets) else None
    return _method(dataset, name)


def _stream_of(dataset: Any) -> Callable[[], Iterable[Any]] | None:
    if isinstance(dataset, ChainDataset) and not hasattr(dataset, "raw_rows"):
        parts = [_stream_of(each) for each in dataset.datasets]
        if all(parts):
            return lambda: chain.from_iterable(read() for read in parts if read)
    return _method(dataset, "raw_rows")


def _method(dataset: Any, name: str) -> Callable[..., Any] | None:
    """A data set may well keep its unscaled array in an attribute named `raw`."""
    found = getattr(dataset, name, None)
    return found if callable(found) else None
