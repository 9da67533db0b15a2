"""What a sample holds, in a few bytes that are the same in every process."""

from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from trainrelay import tree
from trainrelay.reproducibility.object_graph import attributes_of

_FOLD = 1021
# Another processor may round a transform's result differently.
_ROUNDING = 1e-5


class SampleSummary(NamedTuple):
    exact: str
    """A digest of everything but the floating-point values."""
    norm: float
    projections: list[float]
    """Of those values, on fixed random directions. They change by about as much as the values."""

    def matches(self, other: "SampleSummary") -> bool:
        pairs = zip(self.projections, other.projections, strict=True)
        limit = _ROUNDING * max(self.norm, other.norm)
        return self.exact == other.exact and all(abs(a - b) <= limit for a, b in pairs)


def digest_sample(sample: Any) -> bytes:
    hasher = xxhash.xxh3_128()
    for value in _values(sample):
        hasher.update(_bytes(value))
    return hasher.digest()


def summarize_sample(sample: Any) -> SampleSummary:
    hasher, floats = xxhash.xxh3_64(), [np.zeros(0)]
    for value in _values(sample):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            floats.append(np.nan_to_num(value.ravel().astype(np.float64), posinf=1, neginf=-1))
        else:
            # The data may have moved to another folder.
            is_path = isinstance(value, str) and value.startswith("/") and _exists(value)
            hasher.update(_bytes(Path(str(value)).name if is_path else value))
    values = np.concatenate(floats)
    folded = np.pad(values, (0, -len(values) % _FOLD)).reshape(-1, _FOLD).sum(0)
    projections = np.random.RandomState(0).standard_normal((2, _FOLD)) @ folded
    return SampleSummary(hasher.hexdigest(), float(np.linalg.norm(values)), projections.tolist())


def _values(sample: Any, depth: int = 2) -> Iterator[np.ndarray | str | bytes]:
    for _, leaf in tree.leaves(sample):
        if isinstance(leaf, torch.Tensor):
            tensor = leaf.detach().cpu().to_dense()
            yield (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        elif isinstance(leaf, str | bytes | PurePath):
            yield leaf if isinstance(leaf, bytes) else str(leaf)
        elif isinstance(leaf, int | float) or _is_array(leaf):
            array = np.asarray(leaf)
            yield array if array.dtype != object else str(array.tolist())
        elif depth:
            yield from _values(attributes_of(leaf), depth - 1)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")


def _bytes(value: np.ndarray | str | bytes) -> bytes:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return (value.encode(errors="backslashreplace") if isinstance(value, str) else value) + b"\0"


def _exists(text: str) -> bool:
    try:
        return Path(text).exists()
    except OSError:  # Text that is too long for a name.
        return False
