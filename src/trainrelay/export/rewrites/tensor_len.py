"""`len(tensor)` as `tensor.shape[0]`, which `torch.export` can leave open."""

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn


def fits(model: nn.Module, operations: Collection[str]) -> bool:
    return "__len__" in operations


@contextmanager
def applied(model: nn.Module) -> Iterator[None]:
    """Python's own `len` insists on an int, so the files of the model's classes get another."""
    names = {kind.__module__ for each in model.modules() for kind in type(each).__mro__}
    with ExitStack() as stack:
        for name in names & sys.modules.keys():
            is_torch_or_python = name.partition(".")[0] in ("torch", "builtins")
            if not is_torch_or_python and not hasattr(sys.modules[name], "len"):
                stack.enter_context(patch.object(sys.modules[name], "len", _len, create=True))
        yield


def _len(value: Any) -> Any:
    is_open = isinstance(value, Tensor) and value.ndim and isinstance(value.shape[0], torch.SymInt)
    return value.shape[0] if is_open else len(value)
