"""Whether a file's output matches the model's, as pure functions of arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FP32_TOLERANCE = 1e-4
FP16_TOLERANCE = 1e-2
# An error is put down to rounding if it is within this factor of what rounding is seen to cause,
# and never if it is above the cap.
ROUNDING_FACTOR, ROUNDING_CAP = 10, 0.05

# Values this large, and this many times the rest of their row, are a mask such as -1e9 or a
# quantity in other units. As the row's scale they would hide any error in the rest.
_OUTSIZED, _GAP = 1e3, 100


class Difference(NamedTuple):
    error: float
    """The worst row's largest error, relative to its scale. Infinite if they cannot be compared."""
    row: int | None = None
    detail: str = ""


def typical_scale(outputs: list[Array], batch_axis: int | None) -> float:
    """The median size of an output's rows. A row that is near zero is measured against this."""
    rows = (_as_rows(each, batch_axis) for each in outputs)
    sizes = [size for each in rows for size in _row_scales(_magnitudes(each))]
    return float(np.median(sizes)) if sizes else 0.0


def difference(
    expected: Array, actual: Array, batch_axis: int | None = None, typical: float = 0.0
) -> Difference:
    if actual.dtype != expected.dtype:
        return Difference(np.inf, None, f"is {actual.dtype} and should be {expected.dtype}")
    if actual.shape != expected.shape:
        shapes = f"has shape {list(actual.shape)} and should have {list(expected.shape)}"
        return Difference(np.inf, None, shapes)
    if expected.size == 0:
        return Difference(0.0)
    want, got = _as_rows(expected, batch_axis), _as_rows(actual, batch_axis)
    if expected.dtype.kind not in "fc":
        # Rounding may tip a near-tie in one pixel of a million, but never in a row's only label.
        shares = (want != got).mean(axis=1)
        row = int(shares.argmax())
        column = int((want[row] != got[row]).argmax())
        return Difference(float(shares[row]), row, _describe(got[row, column], want[row, column]))
    same = (want == got) | (np.isnan(want) & np.isnan(got))
    with np.errstate(all="ignore"):
        sizes = _magnitudes(want)
        scales = np.maximum(sizes, np.maximum(_row_scales(sizes), typical)[:, None])
        gaps = np.abs(np.subtract(got, want, dtype=np.promote_types(want.dtype, np.float64)))
        errors = np.where(same, 0.0, gaps / scales)
    errors[np.isnan(errors)] = np.inf
    row, column = map(int, np.unravel_index(errors.argmax(), errors.shape))
    detail = _describe(got[row, column], want[row, column])
    return Difference(float(errors[row, column]), row, detail)


def tied_order(
    expected: Sequence[Array], actual: Sequence[Array], tolerance: float
) -> list[int] | None:
    """If the outputs are one list of items ranked by a score, the order that fits `actual` best.

    An item changes places only with one of the same score, which a detector may list either way.
    """
    count = len(expected[0]) if expected[0].ndim else 0
    pairs = list(zip(expected, actual, strict=True))
    if count < 2 or any(w.shape != g.shape or w.shape[:1] != (count,) for w, g in pairs):
        return None
    ranked = (w for w in expected if w.ndim == 1 and w.dtype.kind == "f" and all(w[:-1] >= w[1:]))
    if (scores := next(ranked, None)) is None:
        return None
    order: list[int] = []
    for place in range(count):
        tied = np.abs(scores - scores[place]) <= tolerance * np.abs(scores).max()
        tied[order] = False
        distances = {
            int(other): max(difference(w[place : place + 1], g[[other]]).error for w, g in pairs)
            for other in np.flatnonzero(tied)
        }
        if not distances:
            return None
        order.append(min(distances, key=distances.__getitem__))
    return order


def metrics_agree(expected: float, actual: float, tolerance: float) -> bool:
    if not np.isfinite(expected) or not np.isfinite(actual):
        return str(expected) == str(actual)
    # A tolerance that is raised for one noisy output does not excuse a worse model.
    return abs(actual - expected) <= min(max(tolerance, 1e-3), 1e-2) * max(abs(expected), 1.0)


def _as_rows(array: Array, batch_axis: int | None) -> Array:
    if batch_axis is None or batch_axis >= array.ndim or array.size == 0:
        return array.reshape(1, -1)
    return np.moveaxis(array, batch_axis, 0).reshape(array.shape[batch_axis], -1)


def _magnitudes(rows: Array) -> Array:
    return np.where(np.isfinite(rows), np.abs(rows), 0).astype(np.float64)


def _row_scales(sizes: Array) -> Array:
    outsized = sizes >= _OUTSIZED
    rest = sizes.max(axis=1, where=~outsized, initial=0.0)
    apart = (rest > 0) & (sizes.min(axis=1, where=outsized, initial=np.inf) >= _GAP * rest)
    return np.asarray(np.where(apart, rest, sizes.max(axis=1, initial=0.0)))


def _describe(actual: Any, expected: Any) -> str:
    return f"has {actual:.7g} where PyTorch has {expected:.7g}"
