"""Samples as bytes, which the training process passes on without unpacking them."""

import io
import itertools
import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainrelay.errors import DataError

# Shared memory takes a fixed time to hand over, in which a pipe carries about this much.
_MOST_PIPED_BYTES = 1 << 19


class SharedSample(NamedTuple):
    buffer: Tensor
    start: int
    end: int


Packed = bytes | SharedSample


def pack(sample: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(sample)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise DataError(
            f"a sample of data.train cannot be sent to another process ({error}). Have the stream "
            "give tensors, arrays or plain values, or set data.open_shards: 0 to have one worker "
            "read all of it"
        ) from None
    return file.getvalue()


def unpack(packed: Packed) -> Any:
    return pickle.loads(view_of(packed))


def view_of(packed: Packed) -> bytes | memoryview:
    if isinstance(packed, SharedSample):
        return packed.buffer.numpy().data[packed.start : packed.end]
    return packed


def share(samples: Sequence[Packed]) -> Sequence[Packed]:
    """Large ones move into one tensor, which a DataLoader hands over in shared memory."""
    views = [*map(view_of, samples)]
    edges = [0, *itertools.accumulate(map(len, views))]
    if edges[-1] <= _MOST_PIPED_BYTES:
        return samples
    buffer = torch.frombuffer(bytearray().join(views), dtype=torch.uint8)
    return [SharedSample(buffer, *each) for each in itertools.pairwise(edges)]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own pickle is slow, names an address, and holds all that a view is a view of."""
        if isinstance(value, Tensor):
            with suppress(TypeError, RuntimeError):  # NumPy has no sparse or quantized arrays.
                array = (
                    value.view(torch.int16) if value.dtype is torch.bfloat16 else value
                ).numpy()
                return _tensor, (array, value.dtype, type(value), vars(value))
        return NotImplemented


def _tensor(array: Any, dtype: torch.dtype, kind: type[Tensor], attributes: Any) -> Tensor:
    tensor = torch.from_numpy(array)
    tensor = tensor if tensor.dtype is dtype else tensor.view(dtype)
    tensor = tensor if kind is Tensor else tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor
