"""Finds the state in the user's objects that no checkpoint holds, so that it can be compared."""

import hashlib
import sys
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from trainrelay import torch_compat
from trainrelay.check.verdict import Attribute
from trainrelay.reproducibility.generators import comparable_state, is_generator
from trainrelay.runs.context import RunContext

_MAX_DEPTH = 6
_MAX_ITEMS = 64
_MAX_TENSOR_BYTES = 1 << 20


def module_variables(context: RunContext) -> dict[str, Any]:
    """The variables of the user's own modules."""
    files = set(map(str, context.loaded.code.values()))
    return {
        name: SimpleNamespace(**{k: v for k, v in vars(module).items() if not k.startswith("__")})
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and vars(module).get("__file__") in files
    }


def digest(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    content = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
    return hashlib.sha256(content).hexdigest()


def walk(value: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Attribute]]:
    """The state that no `state_dict` holds: numbers, small tensors, lengths and generators."""
    if isinstance(value, int | float | np.number):
        yield path, Attribute(False, str(value))
    elif is_generator(value):
        yield path, Attribute(True, digest(comparable_state(value)))
    elif isinstance(value, torch.Tensor | np.ndarray):
        # What a module kept of its last forward pass is the same after a resume's first step.
        plain = type(value) is np.ndarray or (type(value) is torch.Tensor and not value.is_sparse)
        if plain and value.nbytes <= _MAX_TENSOR_BYTES and value.dtype != object:
            yield path, Attribute(False, f"values {digest(value)[:6]}")
    elif id(value) not in seen and depth < _MAX_DEPTH:
        seen.add(id(value))
        if isinstance(value, list | deque):
            yield f"len({path})", Attribute(False, str(len(value)))
        for name, item in _children(value):
            if "cache" not in name.lower():  # a cache may differ after a resume
                is_layer = isinstance(item, torch.nn.Module)
                yield from walk(item, f"{path}{name}", 0 if is_layer else depth + 1, seen)


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | deque):
        items = value if len(value) <= _MAX_ITEMS else ()
        return [(f"[{index}]", item) for index, item in enumerate(items)]
    if isinstance(value, dict):
        named = [(f"[{key!r}]", item) for key, item in value.items() if isinstance(key, str)]
        return named if len(value) <= _MAX_ITEMS else []
    if isinstance(value, type | ModuleType | FunctionType):
        return []
    fields = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        fields |= fields.pop(torch_compat.SUBMODULES) | fields.pop(torch_compat.BUFFERS)
        del fields[torch_compat.PARAMETERS]
    return [(f".{name}", item) for name, item in fields.items()]
