"""Whether a file's output matches the model's, as pure functions of arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FP32_TOLERANCE = 1e-4
FP16_TOLERANCE = 1e-2

# A value this large that both sides agree on exactly is a mask, such as -1e9, and sets no scale.
_MASK = 1e4


@dataclass(frozen=True)
class Difference:
    error: float
    """The worst row's largest error, relative to its scale. Infinite if they cannot be compared."""
    row: int | None = None
    detail: str = ""


def typical_scale(outputs: list[Array], batch_axis: int | None) -> float:
    """The median size of an output's rows. A row that is near zero is measured against this."""
    sizes = [size for each in outputs for size in _scales(_rows(each, batch_axis), None)]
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
    want, got = _rows(expected, batch_axis), _rows(actual, batch_axis)
    if expected.dtype.kind != "f":
        # Rounding may tip a near-tie in one pixel of a million, but never in a row's only label.
        shares = (want != got).mean(axis=1)
        row = int(shares.argmax())
        column = int((want[row] != got[row]).argmax())
        return Difference(float(shares[row]), row, _values(got[row, column], want[row, column]))
    want, got = want.astype(np.float64), got.astype(np.float64)
    same = (want == got) | (np.isnan(want) & np.isnan(got))
    with np.errstate(all="ignore"):
        scales = np.maximum(_scales(want, same), typical)
        errors = np.where(same, 0.0, np.abs(got - want) / scales[:, None])
    errors[np.isnan(errors)] = np.inf
    row, column = map(int, np.unravel_index(errors.argmax(), errors.shape))
    return Difference(float(errors[row, column]), row, _values(got[row, column], want[row, column]))


def metrics_agree(expected: float, actual: float, tolerance: float) -> bool:
    if not np.isfinite(expected) or not np.isfinite(actual):
        return str(expected) == str(actual)
    return abs(actual - expected) <= max(tolerance, 1e-3) * max(abs(expected), 1.0)


def _rows(array: Array, batch_axis: int | None) -> Array:
    if batch_axis is None or batch_axis >= array.ndim or array.size == 0:
        return array.reshape(1, -1)
    return np.moveaxis(array, batch_axis, 0).reshape(array.shape[batch_axis], -1)


def _scales(rows: Array, same: Array | None) -> Array:
    sizes = np.abs(rows.astype(np.float64))
    masks = sizes >= _MASK if same is None else same & (sizes >= _MASK)
    counted = np.where(np.isfinite(sizes) & ~masks, sizes, 0.0)
    scales: Array = counted.max(axis=1, initial=0.0)
    return scales


def _values(actual: Any, expected: Any) -> str:
    return f"has {actual:.7g} where PyTorch has {expected:.7g}"
