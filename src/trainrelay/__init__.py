"""Train PyTorch models on machines that fail, and ship only exports that were proved right."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainrelay.checkpoint.checkpointer import Checkpointer

__all__ = ["Checkpointer"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use, because `trainrelay --help` must not wait for torch.
    if name == "Checkpointer":
        from trainrelay.checkpoint.checkpointer import Checkpointer
        from trainrelay.reproducibility.mkl import warm_up_mkl

        # Already now, because a script builds its model before it builds the checkpointer.
        warm_up_mkl()
        return Checkpointer
    raise AttributeError(f"module 'trainrelay' has no attribute {name!r}")
