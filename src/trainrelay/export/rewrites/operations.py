"""Single operations, written with others that ONNX has. Each takes the arguments of torch's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Here three terms of a series and the plain formula are both right to within 1e-5 of the result.
_SERIES_BELOW = 0.02


class _Selected(NamedTuple):
    values: Tensor
    indices: Tensor


def sigmoid(input: Tensor) -> Tensor:
    return 1 / (1 + (-input).exp())


def sigmoid_(input: Tensor) -> Tensor:
    return input.copy_(sigmoid(input))


def log_sigmoid(input: Tensor) -> Tensor:
    return -torch.nn.functional.softplus(-input)


def log1p(input: Tensor) -> Tensor:
    series = input * (1 - input * (1 / 2 - input / 3))
    return torch.where(input.abs() < _SERIES_BELOW, series, (1 + input).log())


def expm1(input: Tensor) -> Tensor:
    series = input * (1 + input * (1 / 2 + input / 6))
    return torch.where(input.abs() < _SERIES_BELOW, series, input.exp() - 1)


def atan2(input: Tensor, other: Tensor) -> Any:
    if not (input.is_floating_point() and other.is_floating_point()):
        return NotImplemented
    # A zero has a sign too, which its reciprocal shows.
    is_below, is_left = input + 1 / input < 0, other + 1 / other < 0
    angle = (input / other).abs().masked_fill((input == 0) & (other == 0), 0).atan()
    angle = torch.where(is_left, torch.pi - angle, angle)
    return torch.where(is_below, -angle, angle)


def adaptive_max_pool(
    axes: int, input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    if return_indices:
        return NotImplemented
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    for axis, count in enumerate(sizes, input.ndim - axes):
        if count is not None:
            size = input.shape[axis]
            bins = [
                (n * size // count, ((n + 1) * size + count - 1) // count) for n in range(count)
            ]
            parts = [input.narrow(axis, start, end - start) for start, end in bins]
            input = torch.stack([part.amax(axis) for part in parts], axis)
    return input


def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    edges, values = sorted_sequence.unsqueeze(-2), input.unsqueeze(-1)
    # It counts the edges that are not above, because torch puts NaN after all of them.
    above = edges > values if right or side == "right" else edges >= values
    return (~above).sum(-1).to(torch.int32 if out_int32 else torch.int64)


def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> _Selected:
    chosen = (each.narrow(dim, k - 1, 1) for each in input.sort(dim))
    return _Selected(*(each if keepdim else each.squeeze(dim) for each in chosen))


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | _Selected:
    if dim is None:
        return median(input.flatten(), 0)[0]
    values, indices = kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim)
    if input.is_floating_point():
        values = values.masked_fill(input.isnan().any(dim, keepdim), torch.nan)
    return _Selected(values, indices)


def cummax(input: Tensor, dim: int) -> _Selected:
    values = _prefixes(input, dim, input.unsqueeze(-1)).amax(-1)
    # Of equal values, torch gives the index of the last.
    peaks = _places(input, dim) * (input == values)
    return _Selected(values, _prefixes(peaks, dim, peaks.new_zeros(())).amax(-1))


def cummin(input: Tensor, dim: int) -> _Selected:
    values, indices = cummax(-input, dim)
    return _Selected(-values, indices)


def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    input = input.to(dtype or (input.dtype if input.is_floating_point() else torch.int64))
    return _prefixes(input, dim, input.new_ones(())).prod(-1)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _prefixes(input, dim, input.new_full((), -torch.inf)).logsumexp(-1)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Any:
    if p in (0, 2):
        return NotImplemented
    gaps = (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs()
    return gaps.amax(-1) if p == torch.inf else gaps.pow(p).sum(-1).pow(1 / p)


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce != "mean" or not input.is_floating_point():
        return NotImplemented
    zeros = torch.zeros_like(input)
    totals = zeros.scatter_add(dim, index, src)
    counts = zeros.scatter_add(dim, index, torch.ones_like(src))
    if include_self:
        return (input + totals) / (counts + 1)
    return torch.where(counts > 0, totals / counts.clamp(min=1), input)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Any:
    if not (input.ndim and index.ndim):
        return NotImplemented
    places = _along(index.long(), source, dim).expand_as(source)
    return input.scatter_add(dim, places, source if alpha == 1 else source * alpha)


def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Any:
    result = index_add(input, dim, index, source, alpha=alpha)
    return result if result is NotImplemented else input.copy_(result)


def _along(values: Tensor, input: Tensor, dim: int) -> Tensor:
    """`values` along `dim`, in a shape that broadcasts to `input`."""
    return values[(..., *[None] * (input.ndim - 1 - dim % input.ndim))]


def _places(input: Tensor, dim: int) -> Tensor:
    return _along(torch.arange(input.shape[dim]), input, dim)


def _prefixes(input: Tensor, dim: int, filler: Tensor) -> Tensor:
    """A new last axis has the values up to each place along `dim`, and then `filler`."""
    dim %= input.ndim
    earlier = torch.arange(input.shape[dim]) <= _places(input, dim)[..., None]
    return torch.where(earlier, input.unsqueeze(-1).transpose(dim, -1), filler)
