"""Tells the same validation rows with other tensors from rows that are new or have drifted.

A data set does not say which row a sample is, so this compares fingerprints of its first rows.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]
Label = float | str
"""A number for a tensor or a real value, and a digest for a class or a text."""
Cause = Literal["time", "source", "table", "setting"]
"""What differs between two fingerprints: the night on which they were taken, a value that may name
or list the rows, a list or map of another kind, or any other value."""

SUMMARY = ("projection", "sum", "norm", "size")

_ROUNDING = 1e-5
# Between nights the machine or an image decoder may change, which moves values by less than this
# share of their spread.
_BETWEEN_NIGHTS = 0.02
# This many coincidences, or a correlation of this many standard errors, do not happen by chance.
_COINCIDENCES = 12
_STANDARD_ERRORS = 5
_TOO_FEW_TO_CORRELATE = 8


@dataclass(frozen=True)
class Fingerprint:
    """Each list has one entry for each of the first rows."""

    summaries: list[list[float]]
    """The figures of `SUMMARY`, for each input of the model."""
    labels: dict[str, list[Label]]
    """What else a batch holds, by its place in the batch."""
    length: int | None
    """That of the whole data set."""
    cells: list[list[float]] | None = None
    """Some of the inputs' own values. They are never stored."""


def changed_tensors(
    old: Fingerprint,
    new: Fingerprint,
    cause: Cause,
    sizes_may_differ: bool = False,
    is_random: bool = False,
) -> Literal["inputs", "targets"] | None:
    """What the same rows give otherwise. None if nothing does, or if they are other rows.

    `is_random` says that the data differs even from itself.
    """
    count = min(len(old.summaries), len(new.summaries))
    before, after = (np.array(each.summaries[:count]) for each in (old, new))
    if before.shape != after.shape:
        return None
    width = before.shape[1]
    resized = old.length != new.length
    cause = "source" if resized and cause != "time" else cause
    sizes = np.s_[:, SUMMARY.index("size") : width : len(SUMMARY)]
    comparable = (before[sizes] == after[sizes]).all(1) | (not sizes_may_differ)
    if old.cells and new.cells and len(old.cells[0]) == len(new.cells[0]):
        before = np.hstack([before, old.cells[:count]])
        after = np.hstack([after, new.cells[:count]])
    slack = _BETWEEN_NIGHTS * before.std(0) if cause == "time" else 0
    moved = (abs(before - after) > _ROUNDING * abs(before).max(0) + slack).any(1) & comparable

    pairs = [(old.labels[k][:count], new.labels[k][:count]) for k in old.labels if k in new.labels]
    varying = [(one, other) for one, other in pairs if len({*one, *other}) > 1]
    agreeing = [one for one, other in varying if _equal(one, other)]
    recoded = any(_is_recoded(one, other, cause) for one, other in varying)
    if not moved.any():
        return "targets" if recoded else None
    if varying and not agreeing and not recoded:
        return None
    # Noise that is added as a data set is built depends on its length. Token ids have none.
    sums = after[:, SUMMARY.index("sum") : width : len(SUMMARY)]
    may_be_noise = is_random or (resized and (sums != sums.round()).any())
    if may_be_noise and not _biased(before[comparable, :width], after[comparable, :width]):
        return None

    # A generator that draws more rows from one seed may repeat the labels, and not the inputs.
    identified = not resized and any(map(_identifies_rows, agreeing))
    classes = [each for each in agreeing if 2 * len(set(each)) <= count]
    groups: list[Hashable] = [tuple(each[row] for each in classes) for row in range(count)]
    if not identified:
        moved &= ~_only_reordered(before, after, groups)
    if 2 * moved.sum() <= comparable.sum():
        # A few corrected rows look like this too, unless nothing that holds rows has changed.
        if cause in ("time", "source") or not moved.any():
            return None
        # A row that was filled in or clipped keeps most of its values, and another row does not.
        kept = before[moved, width:] == after[moved, width:]
        identified |= bool(moved.sum() < _TOO_FEW_TO_CORRELATE and 2 * kept.sum() >= kept.size)
    own = [group for group, taken in zip(groups, moved, strict=True) if taken]
    before, after = before[moved], after[moved]
    if identified or _correlated(before, after, own, width):
        return "inputs"
    return "inputs" if _is_mapped(before[:, width:], after[:, width:]) else None


def _equal(one: Sequence[Label], other: Sequence[Label]) -> bool:
    if not _are_numbers([*one, *other]):
        return one == other
    before, after = np.array(one), np.array(other)
    return bool((abs(before - after) <= _ROUNDING * abs(before).max()).all())


def _is_recoded(one: Sequence[Label], other: Sequence[Label], cause: Cause) -> bool:
    """Whether these are the same targets in other units, or the same classes numbered anew."""
    if cause in ("time", "source") or _equal(one, other):
        return False
    if not _are_numbers([*one, *other]):
        kinds = len(set(zip(one, other, strict=True)))
        return cause == "table" and kinds == len(set(one)) == len(set(other)) <= len(one) // 2
    if min(len(set(one)), len(set(other))) < _TOO_FEW_TO_CORRELATE:
        return False
    return bool(abs(np.corrcoef(np.array(one), np.array(other))[0, 1]) > 1 - _ROUNDING**2 * 100)


def _identifies_rows(labels: Sequence[Label]) -> bool:
    """Whether other rows would have other labels. Sorted ones, or ones in a cycle, may not."""
    if _are_numbers(labels) and len(set(labels)) > max(_COINCIDENCES, len(labels) // 2):
        return True
    followers: dict[Label, Label] = {}
    surprises = 0
    for label, following in pairwise(labels):
        surprises += followers.get(label, following) != following and following in followers
        followers[label] = following
    return surprises >= _COINCIDENCES


def _biased(before: Table, after: Table) -> bool:
    """Whether a column's centre or spread has moved, which another draw of noise does not do."""
    centre = before.mean(0)
    change = np.hstack([after - before, abs(after - centre) - abs(before - centre)])
    error = change.std(0) / math.sqrt(len(change))
    return bool((abs(change.mean(0)) > _STANDARD_ERRORS * error).any())


def _only_reordered(before: Table, after: Table, groups: Sequence[Hashable]) -> NDArray[np.bool_]:
    """The places that differ because a row was added, removed or moved."""
    old, new = (
        [(row.tobytes(), group) for row, group in zip(side, groups, strict=True)]
        for side in (before, after)
    )
    shared = set(old) & set(new)
    return np.array([one in shared or other in shared for one, other in zip(old, new, strict=True)])


def _correlated(before: Table, after: Table, groups: Sequence[Hashable], summaries: int) -> bool:
    """Whether each row resembles its counterpart more than other rows of its class do."""
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    if (freedom := len(groups) - len(numbers) - 2) < _TOO_FEW_TO_CORRELATE // 2:
        return False
    member = np.array([numbers[group] for group in groups])

    def ranked(values: Table) -> Table:
        """Within each class and around 0, so that any rising transform keeps them."""
        ranks = np.zeros_like(values)
        for number, column in product(numbers.values(), range(values.shape[1])):
            own = values[member == number, column]
            below, up_to = (np.searchsorted(np.sort(own), own, side) for side in ("left", "right"))
            ranks[member == number, column] = below + up_to - len(own)
        return ranks

    one, other = ranked(before), ranked(after)
    scale = np.sqrt((one**2).sum(0) * (other**2).sum(0))
    limit = math.tanh(_STANDARD_ERRORS / math.sqrt(freedom))
    varies, strong = scale > 0, abs((one * other).sum(0)) > limit * scale
    return any(
        2 * strong[columns].sum() >= max(1, varies[columns].sum())
        for columns in (np.s_[:summaries], np.s_[:])
    )


def _is_mapped(before: Table, after: Table) -> bool:
    """Whether each value always became the same other one, as under another vocabulary."""
    columns = [(a, b) for a, b in zip(before.T, after.T, strict=True) if (a != b).any()]
    columns = [(a, b) for a, b in columns if len(set(a)) > 1 and len(set(b)) > 1]
    pairs = sum(len(set(zip(a, b, strict=True))) for a, b in columns)
    values = [sum(len(set(column[side])) for column in columns) for side in (0, 1)]
    return pairs in values and len(columns) * len(before) - pairs >= _COINCIDENCES


def _are_numbers(labels: Sequence[Label]) -> bool:
    return all(isinstance(label, float) for label in labels)
