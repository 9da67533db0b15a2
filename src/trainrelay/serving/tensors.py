"""Feeds a version that has no processor, from lists of numbers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrelay.artifact.processor_runtime import Prediction, RawRow, RowError
from trainrelay.artifact.schema import BATCH, TensorInfo, TensorSignature


def read_tensor(value: Any, spec: TensorInfo) -> NDArray[Any]:
    """`value` in the input's type. A number that this would change, as 1.5 to 1, is refused."""
    name, shape = spec["name"], spec["shape"]

    def refuse(problem: str) -> RowError:
        return RowError("field", name, f"the input {name} {problem}")

    try:
        given = np.asarray(value, np.float64)
    except (ValueError, TypeError, OverflowError):
        raise refuse("should hold only numbers, in lists of equal length") from None
    fits = given.ndim == len(shape) and all(
        isinstance(size, str) or size == found
        for size, found in zip(shape, given.shape, strict=True)
    )
    if not fits:
        raise refuse(f"should have the shape {_shape_text(shape)}, not {_shape_text(given.shape)}")
    with np.errstate(all="ignore"), suppress(ValueError, TypeError, OverflowError):
        if np.dtype(spec["dtype"]).kind == "f":
            if (np.isinf(tensor := given.astype(spec["dtype"])) == np.isinf(given)).all():
                return tensor
        elif ((tensor := np.asarray(value, spec["dtype"])) == given).all():
            return tensor
    raise refuse(f"holds a number that {spec['dtype']} cannot")


def _shape_text(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def describe_inputs(signature: TensorSignature) -> str:
    return ", ".join(f"{each['name']} {_shape_text(each['shape'])}" for each in signature["inputs"])


class TensorRows:
    """A processor whose row holds a sample of each input, and its prediction one of each output."""

    def __init__(self, signature: TensorSignature) -> None:
        self._signature = signature
        self.fields = {spec["name"]: "json" for spec in signature["inputs"]}
        specs = [*signature["inputs"], *signature["outputs"]]
        self.is_batched = all(BATCH in spec["shape"] for spec in specs)

    def preprocess(self, rows: list[RawRow]) -> dict[str, NDArray[Any]]:
        return {spec["name"]: _stack(rows, spec) for spec in self._signature["inputs"]}

    def postprocess(self, outputs: Mapping[str, Any], rows: list[RawRow]) -> list[Prediction]:
        def sample(spec: TensorInfo, index: int) -> Any:
            tensor, axis = outputs[spec["name"]], _batch_axis(spec)
            return tensor if axis is None else tensor.take(index, axis)

        specs = self._signature["outputs"]
        return [{spec["name"]: sample(spec, at) for spec in specs} for at in range(len(rows))]


def _stack(rows: list[RawRow], spec: TensorInfo) -> NDArray[Any]:
    if (axis := _batch_axis(spec)) is None:
        return read_tensor(rows[0][spec["name"]], spec)
    one = spec.copy()
    one["shape"] = [size for at, size in enumerate(spec["shape"]) if at != axis]
    return np.stack([read_tensor(row[spec["name"]], one) for row in rows], axis)


def _batch_axis(spec: TensorInfo) -> int | None:
    """Under `export.batch_size: 1` the axis is still there, but has no name."""
    shape = spec["shape"]
    return shape.index(BATCH) if BATCH in shape else 0 if shape[:1] == [1] else None
