"""A shard's bytes, in the safetensors format.

The library copies each tensor, and holds the interpreter's lock while it does, which stalls the
training thread. Here a shard is a header and views of the tensors' own memory.
"""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import safetensors.torch
import torch

from trainrelay.checkpoint.format.manifest import parse_json
from trainrelay.store.base import Parts


def encode(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Parts:
    """`tensors` are contiguous and on the CPU, and must not change while the parts are in use."""
    header: dict[str, Any] = {"__metadata__": metadata}
    parts: Parts = []
    end = 0
    # The widest first, so that each tensor is aligned.
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        span = end, (end := end + tensor.nbytes)
        header[key] = {"dtype": _name(tensor.dtype), "shape": tensor.shape, "data_offsets": span}
        parts.append(_memory(tensor).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *parts]


class Reader:
    def __init__(self, content: bytes) -> None:
        start = 8 + int.from_bytes(content[:8], "little")
        self._header = parse_json(content[8:start], "a shard's header")
        self._data = np.frombuffer(content, np.uint8)[start:]

    def copy(self, key: str, whole: torch.Tensor, offset: list[int]) -> None:
        """Put the piece `key` at its place in `whole`. Rows before or beyond it are left out."""
        entry = self._header[key]
        place, shape, data = whole, entry["shape"], self._data[slice(*entry["data_offsets"])]
        if tuple(shape) != whole.shape or any(offset):
            start, end = max(0, -offset[0]), min(shape[0], len(whole) - offset[0])
            width = len(data) // shape[0]
            data, shape = data[start * width : end * width], [end - start, *shape[1:]]
            offset = [offset[0] + start, *offset[1:]]
            place = whole[tuple(slice(at, at + n) for at, n in zip(offset, shape, strict=True))]
        direct = place.is_cpu and place.is_contiguous()
        block = place if direct else torch.empty(shape, dtype=whole.dtype, device="cpu")
        _memory(block)[:] = data
        if not direct:
            place.copy_(block)


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """The elements of a dense tensor in row-major order, whatever its device and layout."""
    return _memory(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()).data


def is_plain(tensor: torch.Tensor) -> bool:
    hollow = tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
    return not hollow and tensor.layout == torch.strided and is_storable(tensor.dtype)


def is_storable(dtype: torch.dtype) -> bool:
    return _name(dtype) is not None


@cache
def _name(dtype: torch.dtype) -> str | None:
    """What the library calls `dtype`, if it can write it and read it back."""
    try:
        content = safetensors.torch.save({"": torch.zeros(1, dtype=dtype, device="cpu")})
        safetensors.torch.load(content)
    except Exception:
        return None
    entry = json.loads(content[8 : -dtype.itemsize])[""]
    return entry["dtype"] if entry["shape"] == [1] else None  # else it packs several numbers


def _memory(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
