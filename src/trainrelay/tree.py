"""Batches, inputs and outputs: tensors nested in sequences, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

KeyPath = tuple[Any, ...]

_MOST_DESCRIBED = 8


def leaves(tree: Any, path: KeyPath = ()) -> list[tuple[KeyPath, Any]]:
    """Everything in `tree` that is no container, in order, with the keys that lead to it."""
    children = children_of(tree)
    if children is None:
        return [(path, tree)]
    return [leaf for key, child in children.items() for leaf in leaves(child, (*path, key))]


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """A copy of `tree`, in containers of the same types, with `function` applied to its tensors."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if (children := children_of(tree)) is None:
        return tree
    return with_children(tree, {key: map_tensors(function, each) for key, each in children.items()})


def with_children(tree: Any, mapped: dict[Any, Any]) -> Any:
    """A container of the same type as `tree`, which holds these values."""
    if isinstance(tree, list | tuple):
        return getattr(type(tree), "_make", type(tree))(mapped.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return mapped
    clone = copy.copy(tree)
    put: Any = type(tree).__setitem__ if isinstance(tree, MutableMapping) else object.__setattr__
    for key, child in mapped.items():
        put(clone, key, child)
    return clone


def with_tensors(tree: Any, replacements: Iterable[torch.Tensor]) -> Any:
    """`tree` with its tensors replaced, in order."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), tree)


def move_tensors(move: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """As `map_tensors`, but a packed sequence keeps its `batch_sizes`, which must be on the CPU."""
    if isinstance(tree, torch.Tensor):
        return move(tree)
    if (children := children_of(tree)) is None:
        return tree
    stays = "batch_sizes" if isinstance(tree, PackedSequence) else object()
    moved = {k: each if k == stays else move_tensors(move, each) for k, each in children.items()}
    return with_children(tree, moved)


def to_device(tree: Any, device: torch.device) -> Any:
    return move_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), tree)


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """`Tensor.pin_memory` refuses an expanded tensor, whose elements share their memory."""
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.clone() if is_strided and 0 in tensor.stride() else tensor


def describe(tree: Any) -> str:
    """The type and shape of each leaf, for a message."""
    found = [
        f"{'.'.join(map(str, path)) + ': ' if path else ''}{_kind(leaf)}"
        for path, leaf in leaves(tree)
    ]
    return ", ".join(found[:_MOST_DESCRIBED]) + (", ..." if found[_MOST_DESCRIBED:] else "")


def _kind(leaf: Any) -> str:
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}"
    return type(leaf).__name__


def children_of(tree: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key. None if `tree` is no container."""
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, list | tuple):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None
