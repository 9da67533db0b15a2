"""Optional dependencies."""

import importlib
from types import ModuleType

from trainrelay.errors import UsageError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed; in trainrelay's checkout, run: "
            f'pip install ".[{extra}]"'
        ) from None
