"""A shard's bytes, in the safetensors format.

The library copies each tensor, and holds the interpreter's lock while it does, which stalls the
training thread. Here a shard is a header and views of the tensors' own memory.
"""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from trainrelay.store.interface import Parts


class _Type(NamedTuple):
    name: str
    packed: int
    """Numbers in one of torch's elements. The format counts them along the last axis."""


def encode(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Parts:
    """`tensors` are contiguous and on the CPU, and must not change while the parts are in use."""
    header: dict[str, Any] = {"__metadata__": metadata}
    parts: Parts = []
    end = 0
    # The widest first, so that each tensor is aligned.
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        kind, start, end = _type(tensor.dtype), end, end + tensor.nbytes
        assert kind is not None
        shape = [*tensor.shape[:-1], *(size * kind.packed for size in tensor.shape[-1:])]
        header[key] = {"dtype": kind.name, "shape": shape, "data_offsets": [start, end]}
        parts.append(_memory(tensor).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *parts]


class Reader:
    def __init__(self, content: bytes) -> None:
        start = 8 + int.from_bytes(content[:8], "little")
        self._header = json.loads(content[8:start])
        self._data = np.frombuffer(content, np.uint8)[start:]

    def copy(self, key: str, whole: torch.Tensor, offset: list[int]) -> None:
        """Put the piece `key` at its place in `whole`."""
        entry, kind = self._header[key], _type(whole.dtype)
        assert kind is not None
        shape = [*entry["shape"][:-1], *(size // kind.packed for size in entry["shape"][-1:])]
        place = whole
        if tuple(shape) != whole.shape:
            place = whole[tuple(slice(at, at + n) for at, n in zip(offset, shape, strict=True))]
        direct = place.is_cpu and place.is_contiguous()
        block = place if direct else torch.empty(shape, dtype=whole.dtype, device="cpu")
        _memory(block)[:] = self._data[slice(*entry["data_offsets"])]
        if not direct:
            place.copy_(block)


def is_storable(dtype: torch.dtype) -> bool:
    return _type(dtype) is not None


@cache
def _type(dtype: torch.dtype) -> _Type | None:
    """What the library calls `dtype`, if it can write it and read it back."""
    try:
        content = safetensors.torch.save({"": torch.zeros(1, dtype=dtype, device="cpu")})
        safetensors.torch.load(content)
    except Exception:
        return None
    entry = json.loads(content[8 : -dtype.itemsize])[""]
    return _Type(entry["dtype"], entry["shape"][0])


def _memory(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
