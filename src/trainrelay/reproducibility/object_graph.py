"""What the user's objects hold, wherever they keep it: attributes, containers and closures."""

import logging
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

_ATOMS = (str, bytes, int, float, complex, range, np.generic, type(None))
# What these hold belongs to the process, and not to the object that refers to them.
_OPAQUE = (torch.Tensor, np.ndarray, logging.Logger, logging.Handler, threading.Thread)
# A longer container holds data, and a walk through a data set's rows would take minutes.
_LONGEST = 1000
_MOST_OBJECTS = 200_000


def reachable(
    roots: Mapping[str, Any], enters: Callable[[Any], bool] = lambda _: True
) -> Iterator[tuple[str, Any]]:
    """Each object once, with its shortest path, in the same order in every process."""
    waiting = deque(roots.items())
    seen: dict[int, Any] = {}  # It holds the objects, so that no id is used twice.
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield path, value
        if not issubclass(type(value), _OPAQUE) and enters(value):
            waiting += (
                (f"{path}.{name}", part)
                for name, part in _parts(value)
                if not issubclass(type(part), _ATOMS)
            )


def is_user_code(value: Any) -> bool:
    """Whether a function, class or module, or an object's class, is from no installed library."""
    # Not isinstance, which would run a proxy object's own code.
    if issubclass(type(value), types.ModuleType):
        return _is_own_module(str(attributes_of(value).get("__name__")))
    named = value if issubclass(type(value), type | types.FunctionType) else type(value)
    return _is_own_module(str(getattr(named, "__module__", "builtins")))


def attributes_of(value: Any) -> dict[str, Any]:
    """The object's own `__dict__`, found without running any `__getattr__`."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of its lambdas, comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@cache
def _is_own_module(name: str) -> bool:
    if name.partition(".")[0] in ("trainrelay", *sys.stdlib_module_names):
        return False
    file = attributes_of(sys.modules.get(name)).get("__file__") or ""
    return bool(file) and not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.items(value)) if len(value) <= _LONGEST else []
        for number, (key, item) in enumerate(items):
            yield key if isinstance(key, str | int) else number, item
    elif issubclass(kind, list | tuple | deque):
        yield from enumerate(list(value)) if len(value) <= _LONGEST else ()
    elif kind is types.FunctionType:
        yield from _function_parts(value)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield "__self__", value.__self__
    elif kind in (staticmethod, classmethod):
        yield "__func__", value.__func__
    elif kind is property:
        yield "fget", value.fget
    elif issubclass(kind, partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif issubclass(kind, type | types.ModuleType):
        if is_user_code(value):
            yield from ((k, v) for k, v in vars(value).items() if k != "__builtins__")
            yield from ((base.__name__, base) for base in getattr(value, "__bases__", ()))
    else:
        yield from _object_parts(value)


def _object_parts(value: Any) -> Iterator[tuple[str, Any]]:
    yield from list(attributes_of(value).items())
    kind: Any = type(value)
    for name, slot in _slots(kind):
        with suppress(AttributeError):
            yield name, slot.__get__(value)
    if is_user_code(value):
        yield "__class__", type(value)


@cache
def _slots(kind: type) -> list[tuple[str, Any]]:
    slotted = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    members = (item for names in slotted for item in names.items())
    return [each for each in members if isinstance(each[1], types.MemberDescriptorType)]


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    if is_user_code(function):
        yield "__defaults__", function.__defaults__
        yield "__kwdefaults__", function.__kwdefaults__
        for name in (name for each in nested_code(code) for name in each.co_names):
            if name in function.__globals__:
                yield name, function.__globals__[name]
