"""Pinned buffers that share a few blocks.

torch rounds each pinned allocation up to a power of two, so one for each tensor would take up to
twice the state. Here each block has such a size, and is filled with as many tensors as it holds.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 64


class PinnedBlock(NamedTuple):
    size: int
    offsets: dict[str, int]


def pinned_like(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A contiguous, empty buffer for each of `tensors`."""
    buffers = {}
    for block in plan_blocks({name: each.nbytes for name, each in tensors.items()}):
        memory = torch.empty(block.size, dtype=torch.uint8, device="cpu", pin_memory=True)
        for name, offset in block.offsets.items():
            like = tensors[name]
            buffers[name] = memory[offset : offset + like.nbytes].view(like.dtype).view(like.shape)
    return buffers


def plan_blocks(sizes: Mapping[str, int]) -> list[PinnedBlock]:
    """One block for all; or, if that is less, one of half its size and a plan for the rest."""
    if not sizes:
        return []
    whole = _fill(1 << (sum(map(_aligned, sizes.values())) - 1).bit_length(), sizes)
    half = _fill(whole.size // 2, sizes)
    if _aligned(max(sizes.values())) > half.size:
        return [whole]
    rest = plan_blocks({name: size for name, size in sizes.items() if name not in half.offsets})
    return [half, *rest] if sum(each.size for each in rest) < half.size else [whole]


def _fill(capacity: int, sizes: Mapping[str, int]) -> PinnedBlock:
    """The largest first, so that the small ones close the gap."""
    offsets, end = {}, 0
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if end + _aligned(sizes[name]) <= capacity:
            offsets[name], end = end, end + _aligned(sizes[name])
    return PinnedBlock(capacity, offsets)


def _aligned(size: int) -> int:
    return max(1, -(-size // _ALIGNMENT)) * _ALIGNMENT
