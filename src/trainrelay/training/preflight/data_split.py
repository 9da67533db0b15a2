"""Refuses a random split that leaks rows because `data.train` and `data.val` have two seeds."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from trainrelay.data.datasets import rebuilt
from trainrelay.data.loading import SeededSamples, length_of
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.object_graph import attributes_of
from trainrelay.training.preflight import probe
from trainrelay.training.preflight.probe import digest_sample

# For a data set whose rows can be told apart only by reading them.
_MOST_ROWS = {"train": 50_000, "val": 5_000}
_SECONDS = 4
_READ = "the samples"
_DEPTH = 4
# For one that holds something for each row. A million digests would take eight seconds.
_MOST_HELD_ROWS = 200_000

Column = Sequence[int | bytes]
"""What stands for each row: its index in a larger data set, or a digest."""


def refuse_shared_rows(builder: Builder, key: str = "val", other: str = "train") -> None:
    """Rows that the two data sets share under any seed are the user's choice, and pass."""
    built = builder.datasets
    if not built[key].is_drawn:
        return
    with probe.open_samples(builder, other) as train, probe.open_samples(builder, key) as val:
        keys = {"train": other, "val": key}
        found = train and val and _SplitCheck(builder, train, val, keys).shared_by_seed()
    if found:
        raise builder.error(
            ("data", key),
            f": {found[0]} of the {found[1]} rows compared are in data.{other} too, because the "
            "two are built one after the other, and each draws another split. Seed the split "
            "anew each time, as in random_split(..., generator=torch.Generator().manual_seed(0)) "
            "or train_test_split(..., random_state=0)",
        )


class _SplitCheck:
    def __init__(
        self, builder: Builder, train: SeededSamples, val: SeededSamples, keys: Mapping[str, str]
    ) -> None:
        """`keys` says which of the recipe's data sets plays the part of `train`, and of `val`."""
        self.builder, self.train, self.val, self.keys = builder, train, val, keys

    def shared_by_seed(self) -> tuple[int, int] | None:
        """The number of rows that are shared because of the seeds, and the number compared."""
        val, train = self._columns(self.val), self._columns(self.train)
        must_read = not all(any(map(_is_content, each.values())) for each in (val, train))
        if must_read:
            val[_READ], train[_READ] = self._read(self.val, "val"), self._read(self.train, "train")
        suspects = [(a, b) for a in val for b in train if not set(val[a]).isdisjoint(train[b])]
        with ExitStack() as stack:
            if not suspects or not (twins := self._rebuild_under_one_seed(stack)):
                return None
            twin_val, twin_train = (self._columns(twins[key]) for key in ("val", "train"))
            if (_READ, _READ) in suspects:
                twin_val[_READ] = self._read(twins["val"], "val")
                twin_train[_READ] = self._read(twins["train"], "train")
            for a, b in suspects:
                ours, theirs = (val[a], twin_val.get(a, ())), (train[b], twin_train.get(b, ()))
                count, (shared, left) = min(map(len, ours)), _overlaps(ours, theirs)
                if _is_content(val[a]):
                    is_by_seed = _is_beyond_chance(shared, left, count)
                else:
                    others = (self.train, train[b]), (twins["val"], ours[1])
                    is_by_seed = shared > left == 0 and any(
                        self._index_the_same_rows(val[a], *other) for other in others
                    )
                if is_by_seed:
                    return shared, count
        return None

    def _rebuild_under_one_seed(self, stack: ExitStack) -> dict[str, SeededSamples]:
        """Builds both data sets again, under `train`'s seed.

        `train` too is built again, since its first build may have drawn more, for an import.
        """
        twins = {}
        for part, key in self.keys.items():
            with suppress(Exception):  # It may have been possible to build it only once.
                dataset = stack.enter_context(rebuilt(self.builder, key, self.keys["train"]))
                if samples := probe.as_samples(self.builder, dataset):
                    twins[part] = samples
        return twins if len(twins) == 2 else {}

    def _index_the_same_rows(self, ours: Column, other: SeededSamples, theirs: Column) -> bool:
        """Equal indices are other rows if each data set drew its own rows before the split."""
        places = {key: place for place, key in enumerate(theirs)}
        common = [(place, places[key]) for place, key in enumerate(ours) if key in places]

        def compare() -> Iterator[bool]:
            for here, there in common[:8]:
                rows = probe.read_sample(self.val, here, 0), probe.read_sample(other, there, 0)
                yield digest_sample(rows[0]) == digest_sample(rows[1])

        equal = list(probe.in_worker(compare, self.builder))
        return bool(equal) and all(equal)

    def _columns(self, samples: SeededSamples) -> dict[str, Column]:
        """What the data set holds for each row, such as file names, which augmentation keeps."""
        found: dict[str, Column] = {}
        length = samples.length or 0
        places = range(min(length, _MOST_HELD_ROWS))
        with suppress(Exception):
            columns = _columns(samples.dataset, length, places, _DEPTH)
            for name, column in child.with_heartbeats(columns):
                if column and 2 * len(set(column)) > len(column):  # Labels tell no rows apart.
                    found[name] = column
        return found

    def _read(self, samples: SeededSamples, key: str) -> Column:
        def digests() -> Iterator[list[bytes]]:
            indices = range(samples.length or 0)
            indexed = (probe.read_sample(samples, index, 0) for index in indices)
            rows = probe.read_stream(samples) if samples.is_stream else indexed
            found, deadline = [], time.monotonic() + _SECONDS
            for row in islice(rows, _MOST_ROWS[key]):
                child.heartbeat()
                found.append(digest_sample(row))
                if time.monotonic() > deadline:
                    break
            yield found

        return [each for found in probe.in_worker(digests, self.builder) for each in found]


def _overlaps(vals: Sequence[Column], trains: Sequence[Column]) -> list[int]:
    """The rows that each `val` shares with its `train`, among equally many of each."""
    ours, theirs = min(map(len, vals)), min(map(len, trains))
    known = [set(train[:theirs]) for train in trains]
    return [sum(row in rows for row in val[:ours]) for val, rows in zip(vals, known, strict=True)]


def _is_content(column: Column) -> bool:
    return bool(column) and isinstance(column[0], bytes)


def _is_beyond_chance(shared: int, left: int, count: int) -> bool:
    """Data that has duplicates shares a few rows under any seed."""
    return shared - left > 3 * math.sqrt(shared + left) or (left == 0 and 4 * shared >= count > 0)


def _columns(
    value: Any, length: int, places: Sequence[int], depth: int
) -> Iterator[tuple[str, Column]]:
    """For the rows at `places`, of a data set of this `length`."""
    if isinstance(value, np.memmap | str | bytes) or not (depth and places):
        return
    is_rows = isinstance(value, list | tuple | range | np.ndarray | torch.Tensor)
    if isinstance(value, Subset) and len(value) == length:
        indices = [int(value.indices[place]) for place in places]
        yield "indices", indices
        whole = value.dataset
        for name, column in _columns(whole, length_of(whole) or 0, indices, depth - 1):
            yield f"dataset.{name}", column
    elif is_rows and getattr(value, "ndim", None) != 0 and len(value) == length:
        is_flat = getattr(value, "ndim", None) == 1
        rows = value[list(places)].tolist() if is_flat else (value[place] for place in places)
        rows = child.with_heartbeats(rows)
        yield "", [row if type(row) is int else digest_sample(row) for row in rows]
    elif hasattr(type(value), "itertuples"):  # A pandas table.
        if len(value) == length:
            rows = value.iloc[list(places)].itertuples(index=False, name=None)
            yield "", [digest_sample(row) for row in child.with_heartbeats(rows)]
    else:
        for key, part in _parts(value):
            for name, column in _columns(part, length, places, depth - 1):
                yield f"{key}.{name}", column


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return list(items) if len(value) < 100 else []
    return list(attributes_of(value).items()) if hasattr(type(value), "__getitem__") else []
