"""`data.train` and `data.val` are built under two seeds, so a random split cuts them two ways."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from trainrelay.object_graph import attributes_of
from trainrelay.process import child
from trainrelay.recipe.targets import Builder
from trainrelay.training import parts
from trainrelay.training.loading import Samples, length_of
from trainrelay.training.preflight import probe
from trainrelay.training.preflight.digests import digest

# For a data set whose rows can be told apart only by reading them.
_MOST_ROWS = {"train": 50_000, "val": 5_000}
_SECONDS = 4
_DEPTH = 4

Column = Sequence[int | bytes]
"""What stands for each row: its index in a larger data set, or a digest."""


def refuse_shared_rows(builder: Builder) -> None:
    """Rows that the two share whatever the seed are the user's choice."""
    built = parts.datasets(builder)
    if not built["val"].is_drawn:
        return
    with probe.readable(builder, "train") as train, probe.readable(builder, "val") as val:
        found = train and val and _Split(builder, train, val).shared_by_seed()
    if found:
        raise builder.error(
            ("data", "val"),
            f": {found[0]} of the {found[1]} rows compared are in data.train too, because the two "
            "are built under different seeds and split by a global generator. Give the split a "
            "seed of its own, as in random_split(..., generator=torch.Generator().manual_seed(0)) "
            "or train_test_split(..., random_state=0)",
        )


class _Split:
    def __init__(self, builder: Builder, train: Samples, val: Samples) -> None:
        self.builder, self.train, self.val = builder, train, val

    def shared_by_seed(self) -> tuple[int, int] | None:
        """How many of how many rows. The twin is `val` as it is built under `train`'s seed."""
        ours, theirs = self._columns(self.val), self._columns(self.train)
        must_read = not all(any(map(_is_content, each.values())) for each in (ours, theirs))
        if must_read:
            ours["read"], theirs["read"] = self._read(self.val), self._read(self.train)
        known = [(set(column), column) for column in theirs.values()]
        suspects = [
            (name, keys, column)
            for name in ours
            for keys, column in known
            if not keys.isdisjoint(ours[name])
        ]
        with ExitStack() as stack:
            if not suspects or not (twin := self._twin(stack)):
                return None
            twins = self._columns(twin) | ({"read": self._read(twin)} if must_read else {})
            for name, keys, column in suspects:
                count = min(len(ours[name]), len(twins.get(name, ())))
                shared = sum(key in keys for key in ours[name][:count])
                left = sum(key in keys for key in twins.get(name, ())[:count])
                if _is_content(column):
                    is_by_seed = _is_beyond_chance(shared, left, count)
                else:
                    others = (self.train, column), (twin, twins.get(name, ()))
                    is_by_seed = shared > left == 0 and any(
                        self._index_the_same_rows(ours[name], *other) for other in others
                    )
                if is_by_seed:
                    return shared, count
        return None

    def _twin(self, stack: ExitStack) -> Samples | None:
        with suppress(Exception):  # It may have been possible to build it only once.
            dataset = stack.enter_context(parts.rebuilt(self.builder, "val", seed_of="train"))
            return probe.samples_of(self.builder, dataset)
        return None

    def _index_the_same_rows(self, ours: Column, other: Samples, theirs: Column) -> bool:
        """They do not where each data set has drawn its own rows before it split them."""
        places = {key: place for place, key in enumerate(theirs)}
        common = [(place, places[key]) for place, key in enumerate(ours) if key in places]

        def compare() -> Iterator[bool]:
            for here, there in common[:8]:
                yield digest(probe.read(self.val, here, 0)) == digest(probe.read(other, there, 0))

        equal = list(probe.aside(compare, self.builder))
        return bool(equal) and all(equal)

    def _columns(self, samples: Samples) -> dict[str, Column]:
        """What it holds for each row, such as file names. Augmentation cannot disguise those."""
        found: dict[str, Column] = {}
        with suppress(Exception):
            for name, column in child.beating(_columns(samples.dataset, samples.length, _DEPTH)):
                if column and 2 * len(set(column)) > len(column):  # Labels tell no rows apart.
                    found[name] = column
        return found

    def _read(self, samples: Samples) -> Column:
        def digests() -> Iterator[list[bytes]]:
            indices = range(samples.length or 0)
            indexed = (probe.read(samples, index, 0) for index in indices)
            rows = probe.stream(samples) if samples.is_stream else indexed
            found, deadline = [], time.monotonic() + _SECONDS
            for row in islice(rows, _MOST_ROWS["train" if samples is self.train else "val"]):
                child.beat()
                found.append(digest(row))
                if time.monotonic() > deadline:
                    break
            yield found

        return [key for found in probe.aside(digests, self.builder) for key in found]


def _is_content(column: Column) -> bool:
    return bool(column) and isinstance(column[0], bytes)


def _is_beyond_chance(shared: int, left: int, count: int) -> bool:
    """Data that has duplicates shares a few rows under any seed."""
    return shared - left > 3 * math.sqrt(shared + left) or (left == 0 and 4 * shared >= count > 0)


def _columns(value: Any, length: int | None, depth: int) -> Iterator[tuple[str, Column]]:
    """`length` is the data set's, and None for a stream that has none."""
    if isinstance(value, np.memmap | str | bytes) or not depth:
        return
    is_rows = isinstance(value, list | tuple | range | np.ndarray | torch.Tensor)
    if isinstance(value, Subset) and len(value) == length:
        indices = [int(index) for index in value.indices]
        yield "indices", indices
        for name, column in _columns(value.dataset, length_of(value.dataset), depth - 1):
            yield f"dataset.{name}", [column[index] for index in indices]
    elif is_rows and getattr(value, "ndim", 1) and len(value) == length:
        is_flat = getattr(value, "ndim", None) == 1
        rows = value.tolist() if is_flat else value
        yield "", [row if type(row) is int else digest(row) for row in child.beating(rows)]
    elif hasattr(type(value), "itertuples"):  # A pandas table.
        yield from _columns(list(value.itertuples(index=False, name=None)), length, depth)
    else:
        for key, part in _parts(value):
            yield from ((f"{key}.{n}", column) for n, column in _columns(part, length, depth - 1))


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return list(items) if len(value) < 100 else []
    return list(attributes_of(value).items()) if hasattr(type(value), "__getitem__") else []
