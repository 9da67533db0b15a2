"""Undoes what `Optimizer.load_state_dict` does to the types of an optimizer's state.

It casts every tensor to its parameter's type. That rounds a float32 copy of bfloat16 weights, and
turns a counter into a float. It also takes text for a sequence, and garbles it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainrelay.distributed.dtensor import distribute_like


def restore_types(stateful: Any, saved: Any) -> None:
    """For an optimizer that has just loaded `saved`, or an object that wraps or holds some."""
    if not (stored := dict(_optimizers(saved))):
        return
    # A state_dict holds the optimizer's own dict for each parameter, and not a copy.
    for path, loaded in _optimizers(stateful.state_dict()):
        for number in loaded.keys() & stored.get(path, {}).keys():
            own, then = loaded[number], stored[path][number]
            if isinstance(own, dict) and isinstance(then, dict):
                # torch leaves `step` alone, unless a fused kernel needs it as float32.
                names = (own.keys() & then.keys()) - {"step"}
                own.update({name: _typed(own[name], then[name]) for name in names})


def _optimizers(state: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, dict[Any, Any]]]:
    if isinstance(state, dict) and "param_groups" in state and isinstance(state.get("state"), dict):
        yield path, state["state"]
    elif isinstance(state, dict | list | tuple):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _optimizers(item, (*path, key))


def _typed(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        if loaded.dtype == saved.dtype or loaded.shape != saved.shape:
            return loaded
        return torch.empty_like(loaded, dtype=saved.dtype).copy_(distribute_like(saved, loaded))
    if isinstance(saved, str):
        return saved
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _typed(item, saved.get(key)) for key, item in loaded.items()}
    if type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(map(_typed, loaded, saved))
    return loaded
