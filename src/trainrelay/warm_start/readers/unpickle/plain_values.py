"""What a pickle held, as dicts, lists and tensors that are safe to walk as a tree."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainrelay.warm_start.readers import limits


class DeferredTensor:
    """A tensor that the pickle fills in only after it has made references to it."""

    tensor: torch.Tensor | None = None


class _Converted(NamedTuple):
    plain: Any
    values: int
    depth: int


def to_plain(loaded: Any, path: Path) -> Any:
    """A part that is shared is converted once, but counts each time against the limits."""
    done: dict[int, _Converted] = {}
    tensor_bytes: dict[int, int] = {}
    repeated = 0

    def visit(value: Any, level: int) -> _Converted:
        nonlocal repeated
        if isinstance(value, DeferredTensor):
            value = value.tensor
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            tensor_bytes[id(value)] = value.numel() * value.element_size()
        if not isinstance(value, dict | list | tuple):
            return _Converted(value, 1, 0)
        if part := done.get(id(value)):
            limits.check_repeats(path, repeated := repeated + part.values - 1)
            limits.check_depth(path, level + part.depth)
            return part
        limits.check_depth(path, level + 1)  # which also ends a list that holds itself
        items, values, depth = [], 1, 0
        for item in value.values() if isinstance(value, dict) else value:
            inner = visit(item, level + 1)
            items.append(inner.plain)
            values, depth = values + inner.values, max(depth, inner.depth)
        plain = dict(zip(value, items, strict=True)) if isinstance(value, dict) else items
        done[id(value)] = _Converted(plain, values, depth + 1)
        return done[id(value)]

    plain = visit(loaded, 0).plain
    limits.check_unpacked(path, sum(tensor_bytes.values()))
    return plain
