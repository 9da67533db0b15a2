"""Keeps MKL's vector math from giving one process other numbers than the next.

MKL chooses each function's kernel, for each precision, in that function's first call. On Intel
processors, when several threads make that call at once, one of them can get a kernel of low
accuracy (pytorch#188792). A call on a single value runs on one thread, and settles the choice.
"""

from functools import cache

import torch

# What torch hands to MKL, as its header ATen/cpu/vml.h lists it.
FUNCTIONS = (
    *("acos", "asin", "atan", "cos", "sin", "tan", "tanh", "erf", "erfc", "erfinv"),
    *("exp", "log", "log2", "log10", "sqrt", "trunc"),
)


@cache
def warm_up_mkl() -> None:
    """Call it before anything computes. Forks of the process inherit the effect."""
    for dtype in (torch.float32, torch.float64):
        value = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in FUNCTIONS:
            getattr(torch, name)(value)
