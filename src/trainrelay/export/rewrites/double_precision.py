"""Operations that take many steps, which are made in double precision so that no error builds up.

Each takes the arguments of torch's.
"""

import math
from typing import Any

import torch
from torch import Tensor

# Stirling's series is right to within 1e-9 from here on.
_STIRLING_FROM = 8
# Elimination puts a dozen operations into the file for each row.
_MOST_ROWS = 64


def hypot(input: Tensor, other: Tensor) -> Tensor:
    x, y = input.double(), other.double()
    return (x * x + y * y).sqrt().to(input.dtype)


def lgamma(input: Tensor) -> Any:
    if not input.is_floating_point():
        return NotImplemented
    given = input.double()
    x = torch.where(given < 0.5, 1 - given, given)
    y = x + _STIRLING_FROM
    series = (1 - (1 - 2 / (7 * y * y)) / (30 * y * y)) / (12 * y)
    result = (y - 0.5) * y.log() - y + math.log(2 * math.pi) / 2 + series
    for step in range(_STIRLING_FROM):
        result = result - (x + step).log()
    reflected = math.log(math.pi) - (math.pi * (given - given.round())).sin().abs().log() - result
    return torch.where(given < 0.5, reflected, result).to(input.dtype)


def inverse(A: Tensor) -> Any:
    return _eliminate(A, torch.zeros_like(A) + torch.eye(int(A.shape[-1]), dtype=A.dtype))


def solve(A: Tensor, B: Tensor) -> Any:
    is_vector = B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1])
    sides = B[..., None] if is_vector else B
    # These sums only broadcast the batch axes of each to the other's.
    found = _eliminate(A + torch.zeros_like(sides[..., :1]), sides + torch.zeros_like(A[..., :1]))
    return found[..., 0] if is_vector and found is not NotImplemented else found


def _eliminate(matrix: Tensor, sides: Tensor) -> Any:
    """Gauss-Jordan elimination, with the largest value of each column as its pivot."""
    if (size := int(matrix.shape[-1])) > _MOST_ROWS or not matrix.is_floating_point():
        return NotImplemented
    both, rows = torch.cat([matrix, sides], -1).double(), torch.arange(size)[:, None]
    for place in range(size):
        sizes = both[..., place : place + 1].abs().masked_fill(rows < place, -1)
        is_pivot = rows == sizes.argmax(-2, keepdim=True)
        pivot = (both * is_pivot).sum(-2, keepdim=True)
        both = torch.where(is_pivot, both[..., place : place + 1, :], both)
        pivot = pivot / pivot[..., place : place + 1]
        both = torch.where(rows == place, pivot, both - both[..., place : place + 1] * pivot)
    return both[..., size:].to(matrix.dtype)
