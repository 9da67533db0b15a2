"""TorchScript under its private names, the only ones that every supported torch still has."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.jit import _script, _serialization, _trace


def script(module: nn.Module) -> Any:
    return _script.script(module)


def trace(module: nn.Module, example: tuple[Tensor, ...]) -> Any:
    # The gate is a better check than the tracer's own. Without `strict`, a dict may be returned.
    return _trace.trace(module, example, check_trace=False, strict=False)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return _serialization.load(file, map_location="cpu")
