"""What a source holds, whatever its format."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

Layout = Literal["nhwc", "hwio"]


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    optimizer: dict[str, Any] | None = None
    """An optimizer's `state_dict()`."""
    ema: dict[str, Tensor] | None = None
    """Averaged weights, under the keys of `tensors`."""
    step: int | None = None
    """Finished optimizer updates."""
    epoch: int | None = None
    """Finished epochs."""
    best: float | None = None
    best_mode: Literal["min", "max"] | None = None
    """The direction of the metric that `best` measures, where the source records it."""
    best_metric: str | None = None
    """Its name, where the source is a run."""
    layout: Layout | None = None
    """The layout of kernels, where the format fixes one that is not PyTorch's."""
    ordered: bool = False
    """Whether `tensors` is in the order in which its model defined them."""
    buffers: dict[str, Tensor] = field(default_factory=dict)
    """Non-persistent ones that training changed. Only trainrelay's own sources have any."""
