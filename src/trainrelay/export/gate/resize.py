"""Inputs of sizes that the data lacks, to try a dynamic axis beyond them."""

from collections.abc import Iterator, Sequence

import torch

from trainrelay import tree
from trainrelay.export.reference_model import Inputs
from trainrelay.export.signature.data_stats import Axis

# Attention grows with the square of a length, so only small inputs are made much longer.
_FAR_SIZE, _FAR_BYTES, _MAX_BYTES = 1024, 1 << 20, 32 << 20


def sizes_beyond(low: int, high: int, inputs: Inputs) -> list[int]:
    """Sizes outside `low` to `high`. Halves and doubles suit a model that takes only multiples."""
    size = sum(each.nbytes for each in tree.tensors(inputs))
    sizes = {1 if low <= 8 else low // 2, low - 1, high + 1}
    if low == high:
        sizes |= {low // 2, high * 3 // 2}
    if low == high or 2 * size <= _MAX_BYTES:
        sizes.add(2 * high)
    if 4 * high <= _FAR_SIZE and 4 * size <= _FAR_BYTES:
        sizes.add(4 * high)
    return sorted(each for each in sizes if each > 0 and not low <= each <= high)


def resized(inputs: Inputs, axes: Sequence[Axis], low: int, high: int) -> Iterator[Inputs]:
    """`inputs` cut short or repeated on `axes`. In the data, the first spans `low` to `high`."""
    original, generator = tree.tensors(inputs), torch.Generator().manual_seed(0)
    if not all(original[index].shape[axis] for index, axis in axes):
        return
    for size in sizes_beyond(low, high, inputs):
        tensors, first = list(original), original[axes[0][0]].shape[axes[0][1]]
        for index, axis in axes:
            own = original[index].shape[axis]
            tensor = tensors[index].index_select(axis, torch.arange(own * size // first or 1) % own)
            if size > first and tensor.is_floating_point():
                # Exact repeats would tie in every sort, and two runtimes break ties differently.
                added = tensor.narrow(axis, own, tensor.shape[axis] - own)
                added *= 1 - 0.1 * torch.rand(added.shape, generator=generator)
            tensors[index] = tensor
        yield tree.with_tensors(inputs, tensors)
