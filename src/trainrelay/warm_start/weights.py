"""What a source holds, whatever its format, and the conversion of its kernels' layout."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

Layout = Literal["nhwc", "hwio"]


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    optimizer: dict[str, Any] | None = None  # its state_dict()
    ema: dict[str, Tensor] | None = None
    """Averaged weights, under the keys of `tensors`."""
    step: int | None = None  # how many optimizer updates are finished
    epoch: int | None = None  # how many epochs are finished
    best: float | None = None
    best_mode: Literal["min", "max"] | None = None
    best_metric: str | None = None
    """Only a run records which metric `best` measures, and few sources its direction."""
    layout: Layout | None = None
    """The layout of kernels, where the format fixes one that is not PyTorch's."""
    ordered: bool = False
    """Whether `tensors` is in the order in which its model defined them."""
    buffers: dict[str, Tensor] = field(default_factory=dict)
    """Non-persistent buffers that training changed. Only trainrelay's own sources have any."""


def convert_layout(tensor: Tensor, layout: Layout | None, model: nn.Module, key: str) -> Tensor:
    """`tensor` as `key` of `model` holds it.

    The receiving module decides, since a square kernel and a square embedding look alike.
    """
    if layout is None or not key.endswith(("weight", "bias")):
        return tensor
    path, _, role = key.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, nn.Linear | nn.MultiheadAttention):
        return _dense(tensor, getattr(module, role)) if layout == "hwio" else tensor
    if role != "weight" or tensor.ndim < 3 or isinstance(module, nn.LayerNorm):
        return tensor
    if layout == "nhwc":
        return tensor.movedim(-1, 1)
    groups, channels = getattr(module, "groups", 1), getattr(module, "in_channels", 0)
    if groups == tensor.shape[-2] == channels and not getattr(module, "transposed", False):
        tensor = tensor.flatten(-2).unsqueeze(-2)  # depthwise: from (..., in, multiplier)
    return tensor.permute(-1, -2, *range(tensor.ndim - 2))


def _dense(tensor: Tensor, target: Tensor) -> Tensor:
    # Keras's attention gives the heads an axis of their own, on either side of the kernel.
    if target.ndim == 1:
        return tensor.flatten()
    for split in range(1, tensor.ndim):
        if tensor.ndim == 2 or math.prod(tensor.shape[:split]) == target.shape[1]:
            return tensor.reshape(math.prod(tensor.shape[:split]), -1).T
    return tensor
