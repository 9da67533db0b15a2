"""How a processor's inputs and predictions differ from the right ones, as pure functions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainrelay.artifact.processor_runtime import Arrays
from trainrelay.artifact.schema import BATCH, TensorInfo
from trainrelay.export.gate import compare
from trainrelay.export.gate.compare import Array


class InputDifference(NamedTuple):
    error: float
    """Relative to the input's scale. It is infinite for another shape or another integer."""
    name: str
    place: int
    """That of the row in its batch."""
    got: str
    wanted: str
    in_shape: bool = False
    may_be_padding: bool = False
    """Then only the outputs can tell whether it matters."""


def batch_axis(spec: TensorInfo) -> int | None:
    return spec["shape"].index(BATCH) if BATCH in spec["shape"] else None


def row_of(arrays: Arrays, specs: Sequence[TensorInfo], place: int) -> Arrays:
    """One row of a batch, as a batch of one. An array without a batch axis stays whole."""
    return [
        array if (axis := batch_axis(spec)) is None else array.take([place], axis)
        for array, spec in zip(arrays, specs, strict=True)
    ]


def input_differences(
    wanted: Arrays, got: Arrays, specs: Sequence[TensorInfo], scales: Sequence[float]
) -> Iterator[InputDifference]:
    """One for each input that is not the very same."""
    for want, have, spec, scale in zip(wanted, got, specs, scales, strict=True):
        name, axis = spec["name"], batch_axis(spec)
        if have.shape != want.shape:
            shapes = f"the shape {list(have.shape)}", str(list(want.shape))
            yield InputDifference(math.inf, name, 0, *shapes, True, _may_be_padding(want, have))
        elif not np.array_equal(want, have, equal_nan=want.dtype.kind == "f"):
            found = compare.difference(want, have, axis, scale)
            place = (found.row or 0) if axis is not None else 0
            ours, theirs = (
                each if axis is None else each.take(place, axis) for each in (have, want)
            )
            index = _farthest(ours, theirs)
            at = f" at {list(index)}" if index else ""
            error = found.error if want.dtype.kind == "f" else math.inf
            yield InputDifference(
                error, name, place, f"{ours[index]:.7g}{at}", f"{theirs[index]:.7g}"
            )


def _may_be_padding(one: Array, other: Array) -> bool:
    """Padding at either end of an axis repeats one value, or counts on as positions do."""
    if one.ndim != other.ndim:
        return True  # the model will refuse it, in its own words
    axis, *more = np.flatnonzero(np.not_equal(one.shape, other.shape))
    short, long = sorted((np.moveaxis(each, axis, 0) for each in (one, other)), key=len)
    ends = long[len(short) :], long[: len(long) - len(short)]
    steps = (np.diff(each.astype(np.float64), axis=0) for each in ends)
    return bool(more) or any(np.isin(np.nan_to_num(each), (0, 1)).all() for each in steps)


def _farthest(one: Array, other: Array) -> tuple[int, ...]:
    same = (one == other) | ((one != one) & (other != other))
    with np.errstate(invalid="ignore"):
        gaps = np.where(same, 0, np.abs(np.subtract(one, other, dtype=np.float64)))
    return tuple(map(int, np.unravel_index(np.nan_to_num(gaps, nan=np.inf).argmax(), gaps.shape)))


def agree_but_for_padding(alone: Array, in_batch: Array, scale: float, tolerance: float) -> bool:
    """A row's output in a batch may be longer, at either end of an axis."""
    starts = tuple(slice(size) for size in alone.shape)
    ends = tuple(slice(-size, None) for size in alone.shape)
    parts = (np.asarray(in_batch[each]) for each in (starts, ends))
    return any(compare.difference(alone, each, None, scale).error <= tolerance for each in parts)


def prediction_difference(one: Any, other: Any, tolerance: float, path: str = "") -> str | None:
    """The first value that differs by more than rounding, as in "score is 0.5 and 0.7"."""
    if one == other:
        return None
    pairs: Mapping[str, tuple[Any, Any]]
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        pairs = {f"{path}.{key}" if path else key: (one[key], other[key]) for key in one}
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        pairs = {f"{path}[{i}]": pair for i, pair in enumerate(zip(one, other, strict=True))}
    else:
        are_floats = isinstance(one, float) and isinstance(other, float)
        is_close = are_floats and math.isclose(one, other, rel_tol=tolerance, abs_tol=1e-7)
        values = f"{repr(one)[:60]} and {repr(other)[:60]}"
        return None if is_close else f"{path or 'the prediction'} is {values}"
    found = (prediction_difference(*pair, tolerance, key) for key, pair in pairs.items())
    return next(filter(None, found), None)
