"""What a rewrite is, and the mode through which most of them replace an operation."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import nn
from torch.overrides import TorchFunctionMode

Replacements = Mapping[str, Callable[..., Any]]
"""By an operation's name, which is the same for `torch.sort` and `Tensor.sort`."""
# torch takes NumPy's names for these arguments too.
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}


class Rewrite(NamedTuple):
    name: str
    reason: str
    fits: Callable[[nn.Module, Collection[str]], bool]
    """It is given the model, and the names of the operations that a forward pass calls."""
    applied: Callable[[nn.Module], AbstractContextManager[Any]]
    """A context for one forward pass. It must leave the model as it found it."""
    formats: Collection[str] = ("onnx", "torchscript", "pt2")
    first: bool = False
    """Whether to try it before the unchanged model, whose file would be no good even if right."""


def replacing(name: str, reason: str, replacements: Replacements, first: bool = False) -> Rewrite:
    """A rewrite of single operations. torch's own formats have them all, so it is for ONNX."""
    return Rewrite(
        name,
        reason,
        fits=lambda model, operations: not replacements.keys().isdisjoint(operations),
        applied=lambda model: ReplacedOperations(replacements),
        formats=("onnx",),
        first=first,
    )


class ReplacedOperations(TorchFunctionMode):
    """A replacement returns `NotImplemented` for a call that it leaves to torch.

    A call with arguments that the replacement does not take is left to torch too.
    """

    def __init__(self, replacements: Replacements) -> None:
        self.replacements = replacements
        self.has_replaced = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, result = kwargs or {}, NotImplemented
        if replacement := self.replacements.get(getattr(func, "__name__", "")):
            named = {_ALIASES.get(name, name): value for name, value in kwargs.items()}
            if _takes(replacement, args, named):
                result = replacement(*args, **named)
        self.has_replaced |= result is not NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result


def _takes(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
