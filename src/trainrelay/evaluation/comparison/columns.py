"""Takes a batch or a model's outputs apart by rows, whatever containers they come in."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from trainrelay import tree

Column = Any
"""A tensor, an array, a list or a tuple, with one entry for each row."""


class Layout:
    """Where the columns lie in batches that are like `example`, which has `rows` rows.

    It is a guess from the lengths, so whoever relies on it must check the result.
    """

    def __init__(self, example: Any, rows: int) -> None:
        self._example = example
        self._paths = list(_find_columns(example, rows, ()))

    def columns(self, batch: Any) -> list[Column]:
        return [value_at(batch, path) for path in self._paths]

    def pick(self, columns: Sequence[Column], rows: torch.Tensor) -> Any:
        """A batch of copies of these rows."""
        picked = (_pick(column, rows) for column in columns)
        return _replaced(self._example, dict(zip(self._paths, picked, strict=True)), ())


def value_at(batch: Any, path: tree.KeyPath) -> Any:
    for key in path:
        is_indexed = isinstance(key, int) or isinstance(batch, Mapping)
        batch = batch[key] if is_indexed else getattr(batch, key)
    return batch


def row_shapes(columns: Sequence[Column]) -> Hashable:
    """Batches can be joined only if these are equal."""
    return tuple(getattr(column, "shape", ())[1:] for column in columns)


def join(parts: Sequence[Column]) -> Column:
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(list(parts))
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return type(parts[0])(chain.from_iterable(parts))


def size_in_bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.nbytes
    return sum(getattr(leaf, "nbytes", 0) for _, leaf in tree.leaves(value))


def _find_columns(value: Any, rows: int, path: tree.KeyPath) -> Iterator[tree.KeyPath]:
    if _is_column(value, rows):
        yield path
        return
    for key, child in (tree.children_of(value) or {}).items():
        yield from _find_columns(child, rows, (*path, key))


def _is_column(value: Any, rows: int) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return tuple(value.shape[:1]) == (rows,)
    if type(value) not in (list, tuple) or len(value) != rows:
        return False
    # `[inputs, labels]` has two entries, and so does each of them in a batch of two rows.
    return not all(_is_column(each, rows) or _holds_columns(each, rows) for each in value)


def _holds_columns(value: Any, rows: int) -> bool:
    parts = value.values() if isinstance(value, Mapping) else ()
    return bool(parts) and all(_is_column(x, rows) for x in parts)


def _pick(column: Column, rows: torch.Tensor) -> Column:
    if isinstance(column, torch.Tensor):
        return column.index_select(0, rows)
    if isinstance(column, np.ndarray):
        return column[rows.numpy()]
    return tree.map_tensors(torch.clone, type(column)(column[row] for row in rows.tolist()))


def _replaced(value: Any, columns: Mapping[tree.KeyPath, Column], path: tree.KeyPath) -> Any:
    if path in columns:
        return columns[path]
    if (children := tree.children_of(value)) is None:
        return value
    new = {key: _replaced(child, columns, (*path, key)) for key, child in children.items()}
    return tree.with_children(value, new)
