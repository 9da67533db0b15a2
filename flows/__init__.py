"""The Prefect flows, to call or to nest. docs/python.md describes them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainrelay.flows.public import export, promote, resume, run

__all__ = ["export", "promote", "resume", "run"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the embedded server can start while Prefect is being imported.
    if name in __all__:
        importlib.import_module("trainrelay.telemetry").turn_off()
        return getattr(importlib.import_module("trainrelay.flows.public"), name)
    raise AttributeError(f"module 'trainrelay.flows' has no attribute {name!r}")
