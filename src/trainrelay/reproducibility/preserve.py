"""Runs the user's code on trial, and then takes back what it has changed."""

import math
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainrelay.distributed.dtensor import is_distributed, local
from trainrelay.reproducibility import object_graph
from trainrelay.reproducibility.generators import is_generator, snapshot_generators
from trainrelay.reproducibility.object_graph import is_user_code, reachable

_HOLDERS = (nn.Module, torch.optim.Optimizer, torch.utils.data.Dataset, types.SimpleNamespace)
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_LINKS = (tuple, partial, types.MethodType, types.FunctionType, staticmethod, classmethod, property)
SMALL_BYTES = 1 << 16
_MOST_DATA_ARRAYS = 2000

Undo = Callable[[], object]


@contextmanager
def preserved(
    *roots: Any, keep: Callable[[Tensor], Undo] | None = None, most_arrays: float = math.inf
) -> Iterator[Undo]:
    """Afterwards the tensors, attributes, variables and generators of `roots` are as they were.

    Calling what it yields restores them sooner. `keep` notes a tensor's state, by default as a
    copy in the host's memory. A library's other objects, such as an open file, are left alone:
    half of their state is out of Python's sight.
    """
    restore = _snapshot(roots, keep or snapshot_tensor, most_arrays)
    try:
        yield restore
    finally:
        restore()


def preserved_data(*roots: Any) -> AbstractContextManager[Undo]:
    """Enough for a counter or a running mean. A data set's own tensors may fill the memory."""
    return preserved(*roots, keep=_keep_if_small, most_arrays=_MOST_DATA_ARRAYS)


def snapshot_data(*roots: Any) -> Undo:
    return _snapshot(roots, _keep_if_small, _MOST_DATA_ARRAYS)


def _snapshot(roots: Sequence[Any], keep: Callable[[Tensor], Undo], most_arrays: float) -> Undo:
    held = [value for _, value in reachable(_numbered(roots))]
    # A package that a recipe names is the user's, even if it is installed.
    packages = {_package(root) for root in roots} - {"torch", *sys.stdlib_module_names}

    def is_entered(value: Any) -> bool:
        return issubclass(type(value), _HOLDERS + _CONTAINERS + _LINKS) or is_own(value)

    def is_own(value: Any) -> bool:
        is_plain = not issubclass(type(value), type | types.ModuleType)
        return is_user_code(value) or (is_plain and _package(value) in packages)

    found = reachable(_numbered([*roots, *filter(is_own, held)]), is_entered)
    undos: list[Undo] = []
    arrays = 0
    for _, value in found:
        is_array = issubclass(type(value), Tensor | np.ndarray)
        arrays += is_array
        if not is_array or arrays <= most_arrays:
            undos += _undos(value, is_entered(value), keep)
    undos.append(snapshot_generators(filter(is_generator, held)))

    def restore() -> None:
        for undo in undos:
            undo()

    return restore


def _keep_if_small(tensor: Tensor) -> Undo:
    return snapshot_tensor(tensor) if tensor.nbytes <= SMALL_BYTES else lambda: None


def _numbered(values: Sequence[Any]) -> dict[str, Any]:
    return {str(number): value for number, value in enumerate(values)}


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _undos(value: Any, is_entered: bool, keep: Callable[[Tensor], Undo]) -> Iterator[Undo]:
    kind = type(value)
    if issubclass(kind, Tensor):
        is_odd = value.is_meta or value.is_nested or value.is_quantized
        if value.layout == torch.strided and not (is_odd or nn.parameter.is_lazy(value)):
            yield keep(value)
    elif kind is np.ndarray:
        if value.flags.writeable and value.nbytes <= SMALL_BYTES:
            yield partial(np.copyto, value, value.copy())
    elif issubclass(kind, _CONTAINERS):
        yield _container_undo(value)
    elif kind is types.FunctionType:
        yield from _variable_undos(value) if is_user_code(value) else ()
    elif issubclass(kind, type):
        # Not their subclasses, since an enum's members cannot be assigned.
        numbers = {k: v for k, v in vars(value).items() if type(v) in (bool, int, float)}
        if is_user_code(value):
            yield from (partial(setattr, value, *each) for each in numbers.items())
    elif is_entered and kind is not types.ModuleType:
        yield _container_undo(object_graph.attributes_of(value))


def _container_undo(container: Any) -> Undo:
    # A subclass may give other items than it holds, as a list that augments its samples does.
    base: Any = next(each for each in _CONTAINERS if isinstance(container, each))
    is_dict = issubclass(base, dict)
    items = base.items if is_dict else base.__iter__
    kept = list(items(container))

    def undo() -> None:
        now = list(items(container))
        pairs = zip(now, kept, strict=False)
        if len(now) == len(kept) and all(
            (a[0] is b[0] and a[1] is b[1]) if is_dict else a is b for a, b in pairs
        ):
            return
        base.clear(container)
        if is_dict:
            for key, item in kept:
                base.__setitem__(container, key, item)
        else:
            (base.update if base is set else base.extend)(container, kept)

    return undo


def _variable_undos(function: types.FunctionType) -> Iterator[Undo]:
    variables = function.__globals__
    names = {name for code in object_graph.nested_code(function.__code__) for name in code.co_names}
    yield partial(variables.update, {name: variables[name] for name in names & variables.keys()})
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield partial(setattr, cell, "cell_contents", cell.cell_contents)


def snapshot_tensor(tensor: Tensor) -> Undo:
    # `data` is another tensor on the same memory, so it outlasts a `tensor.data = ...`.
    memory = local(tensor).data
    values, trains = memory.to("cpu", copy=True), tensor.requires_grad
    gradient = tensor.grad if tensor.is_leaf else None

    def undo() -> None:
        if not is_distributed(tensor) and not tensor.is_set_to(memory):
            tensor.data = memory
        # FSDP moves its shards in its first forward pass.
        now = local(tensor).data
        if _differ(now.cpu(), values):
            now.copy_(values)
        if tensor.is_leaf:
            tensor.requires_grad_(trains).grad = gradient

    return undo


def _differ(one: Tensor, other: Tensor) -> bool:
    """NaN is no change. A tensor that holds one may lie in memory that cannot be written to."""
    if torch.equal(one, other):
        return False
    return one.shape != other.shape or not ((one == other) | (one.isnan() & other.isnan())).all()
