"""Kernels in PyTorch's layout."""

import math

from torch import Tensor, nn

from trainrelay.warm_start.weights import Layout


def convert(tensor: Tensor, layout: Layout | None, model: nn.Module, key: str) -> Tensor:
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
    depthwise = (
        getattr(module, "groups", 1) == tensor.shape[-2] == getattr(module, "in_channels", 0)
    )
    if depthwise and not getattr(module, "transposed", False):
        tensor = tensor.flatten(-2).unsqueeze(-2)  # from (..., in, multiplier)
    return tensor.permute(-1, -2, *range(tensor.ndim - 2))


def _dense(tensor: Tensor, target: Tensor) -> Tensor:
    # Keras's attention gives the heads an axis of their own, on either side of the kernel.
    if target.ndim == 1:
        return tensor.flatten()
    for split in range(1, tensor.ndim):
        if tensor.ndim == 2 or math.prod(tensor.shape[:split]) == target.shape[1]:
            return tensor.reshape(math.prod(tensor.shape[:split]), -1).T
    return tensor
