"""Watches a forward pass operation by operation, and knows which line asked for each."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TORCH = str(Path(torch.__file__).parent)
# The export package is what calls the model, so its frames are never the model's own code.
_OURS = str(Path(__file__).parents[1])


class CallSite(NamedTuple):
    """One call in a forward pass. It is the same in a trace as in an ordinary pass."""

    file: str
    line: int
    operation: str
    repeat: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


class OpWatcher(TorchFunctionMode):
    """A `Watcher` that passes the result of each torch operation to `observe`."""

    def __call__(self, inputs: Sequence[Tensor]) -> Self:
        self._repeats: Counter[tuple[str, int, str]] = Counter()
        return self

    def observe(self, site: CallSite, arguments: Any, result: Any) -> Any:
        """Returns what the model is to get in place of `result`."""
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        place = (*_caller(), getattr(func, "__name__", str(func)))
        self._repeats[place] += 1
        return self.observe(CallSite(*place, self._repeats[place]), (args, kwargs), result)


def failing_line(error: BaseException) -> str | None:
    """The innermost line of the model's own code that `error`, or its cause, passed through."""
    lines = [
        f"{Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if isinstance(frame.f_locals.get("self"), torch.nn.Module)
        and not frame.f_code.co_filename.startswith((_TORCH + "/", _OURS, "<"))
    ]
    return (error.__cause__ and failing_line(error.__cause__)) or (lines[-1] if lines else None)


def _caller() -> tuple[str, int]:
    """The innermost line outside torch, or in a model made of torch's layers alone, the layer's."""
    frame: Any = sys._getframe(2)
    layer = None
    while frame and frame.f_code.co_filename.startswith(_TORCH + "/"):
        if layer is None and frame.f_code.co_name == "forward":
            layer = frame
        frame = frame.f_back
    if layer and (frame is None or frame.f_code.co_filename.startswith(_OURS)):
        frame = layer
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
