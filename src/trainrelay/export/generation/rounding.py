"""How far apart two sets of logits are, and where rounding explains that."""

from collections.abc import Iterable

import torch
from torch import Tensor

from trainrelay.export.gate.compare import ROUNDING_CAP, ROUNDING_FACTOR

# At the default tolerance, the first passes move a weight by up to 10 units in its last place.
_SMALL_NUDGES = 6


def logit_errors(expected: Tensor, actual: Tensor) -> Tensor:
    """At each position, the largest difference as a share of the largest logit's size."""
    # Some models rule a token out with the lowest number that there is, which is no scale.
    sizes = expected.abs()
    scales = sizes.masked_fill_(~(sizes < 1e4), 0).amax(-1).clamp(min=1e-6)
    gaps = (actual - expected).abs_().masked_fill_(actual == expected, 0)
    return (gaps.amax(-1) / scales).nan_to_num(torch.inf, torch.inf)


def beyond_rounding(
    wrong: Tensor,
    expected: Tensor,
    actual: Tensor,
    plain: Tensor,
    nudged: Iterable[Tensor],
    tolerance: float,
) -> Tensor:
    """Those of the `wrong` positions that PyTorch's own rounding does not explain.

    `plain` is one pass of PyTorch, and `nudged` is that pass with weights that have been moved.
    `expected` may come from `generate`, so its distance from them is no measure of rounding.
    """
    errors, written = logit_errors(expected, actual), actual.argmax(-1)
    noise, is_chosen = torch.zeros_like(errors), expected.argmax(-1) == written
    to_expected, to_actual = logit_errors(plain, expected), logit_errors(plain, actual)
    for number, logits in enumerate(nudged):
        if number < _SMALL_NUDGES:  # a deep model magnifies rounding at some positions only
            moved = logit_errors(plain, logits).nan_to_num(posinf=0)
            noise = noise.maximum(moved * ROUNDING_FACTOR).clamp(max=ROUNDING_CAP)
        is_chosen |= logits.argmax(-1) == written
        to_expected = to_expected.minimum(logit_errors(logits, expected))
        to_actual = to_actual.minimum(logit_errors(logits, actual))
        is_noise = (errors <= noise) & is_chosen
        # A router between two experts turns rounding into a large difference.
        is_either = (to_actual <= tolerance) & (to_expected <= noise.clamp(min=tolerance))
        if not (wrong := wrong & ~is_noise & ~is_either).any():
            break
    return wrong
