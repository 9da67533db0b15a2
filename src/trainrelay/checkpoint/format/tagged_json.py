"""State as JSON that loses nothing. What JSON has no type for is `{"$tag": content}`."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainrelay import torch_compat
from trainrelay.distributed.dtensor import is_distributed
from trainrelay.errors import Damaged, StateError, headline

Keep = Callable[[torch.Tensor, str], str]

MAX_DEPTH = 100
MAX_DIGITS = 4300
"""Python's own limit on reading a number from text."""

_TOO_LARGE = 10**MAX_DIGITS
_AS_THEY_ARE = {type(None), bool, str}
_TENSORS = {torch.Tensor, torch.nn.Parameter}
_COLLECTIONS: dict[str, Any] = {
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$size": torch.Size,
}
_MAPS: dict[str, Any] = {"$dict": dict, "$ordered": OrderedDict, "$counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPS).items()}


def encode(value: Any, path: str, keep: Keep, depth: int = 0) -> Any:
    """`keep` is handed each tensor and its path, and returns the name to refer to it by."""
    # Training waits for this, and most values are one of these two.
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is int and -_TOO_LARGE < value < _TOO_LARGE):
        return value
    if kind in _TENSORS:
        return {"$tensor": keep(value, path)}
    if kind is int:
        raise StateError(f"cannot save {path}: a whole number may have up to {MAX_DIGITS} digits")
    if depth >= MAX_DEPTH and kind is not float:
        raise StateError(
            f"cannot save {path[:100]}...: state may be nested up to {MAX_DEPTH} levels deep; "
            "does it contain itself?"
        )
    return _encode_other(value, path, keep, depth + 1)


def _encode_other(value: Any, path: str, keep: Keep, depth: int) -> Any:
    def inner(item: Any, path: str) -> Any:
        return encode(item, path, keep, depth)

    def items(values: Any) -> list[Any]:
        return [encode(item, f"{path}/{index}", keep, depth) for index, item in enumerate(values)]

    def pairs(mapping: Any) -> list[Any]:
        return [[inner(k, path), encode(v, f"{path}/{k}", keep, depth)] for k, v in mapping.items()]

    kind = type(value)
    if kind is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if is_distributed(value):
        return {"$tensor": keep(value, path)}
    if kind is list:
        return items(value)
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: encode(item, f"{path}/{key}", keep, depth) for key, item in value.items()}
    if kind is OrderedDict and torch_compat.state_metadata(value) is not None:
        # A module's state: layers read their version from `_metadata` when they load.
        return {"$module": [pairs(value), inner(dict(torch_compat.state_metadata(value)), path)]}
    if kind in _TAGS:
        return {_TAGS[kind]: pairs(value) if _TAGS[kind] in _MAPS else items(value)}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {"$defaultdict": [value.default_factory.__name__, pairs(value)]}
    if kind is deque:
        return {"$deque": [value.maxlen, items(value)]}
    if kind is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if kind is np.ndarray and _is_portable(value.dtype):
        return {"$ndarray": keep(torch.from_numpy(value.copy()), path)}
    if isinstance(value, np.generic) and _is_portable(value.dtype):
        return {"$numpy": [value.dtype.name, inner(value.item(), path)]}
    if kind is torch.dtype:
        return {"$dtype": str(value).removeprefix("torch.")}
    if kind is torch.device:
        return {"$device": str(value)}
    raise StateError(
        f"cannot save {path}, which is a {kind.__module__}.{kind.__qualname__}; a state_dict may "
        "hold tensors, arrays, numbers, text and containers of them"
    )


def _is_portable(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative


def decode(value: Any, tensor: Callable[[str], torch.Tensor]) -> Any:
    try:
        return _decode(value, tensor)
    except RecursionError:
        raise Damaged("the checkpoint's state cannot be read: it is nested too deep") from None
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise Damaged(f"the checkpoint's state cannot be read: {headline(error)}") from None


def _decode(value: Any, tensor: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    tag = next(iter(value), "")
    if not tag.startswith("$"):
        return {key: _decode(item, tensor) for key, item in value.items()}
    content = _decode(value[tag], tensor)
    if tag in _MAPS:
        return _MAPS[tag](dict(content))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    match tag:
        case "$tensor":
            return tensor(content)
        case "$ndarray":
            return tensor(content).numpy()
        case "$float":
            return float(content)
        case "$module":
            state: Any = OrderedDict(content[0])
            torch_compat.set_state_metadata(state, OrderedDict(content[1]))
            return state
        case "$defaultdict":
            return defaultdict(_FACTORIES[content[0]], content[1])
        case "$deque":
            return deque(content[1], content[0])
        case "$bytes":
            return base64.b64decode(content)
        case "$numpy":
            return np.dtype(content[0]).type(content[1])
        case "$dtype" if isinstance(dtype := vars(torch).get(content), torch.dtype):
            return dtype
        case "$device":
            return torch.device(content)
    raise StateError(f"the checkpoint holds state with the unknown tag {tag}")
