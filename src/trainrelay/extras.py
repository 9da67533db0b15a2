"""Optional dependencies."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from trainrelay.errors import UsageError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    with needs_extra(extra):
        return importlib.import_module(module)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """For `import` statements, which a type checker can follow as it cannot follow `require`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed; in trainrelay's checkout, run: "
            f'pip install ".[{extra}]"'
        ) from None
