"""What a champion is taken to output for the classes that only the challenger has."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trainrelay.evaluation.comparison.labels import LabelReader
from trainrelay.export.reference_model import ReferenceModel

LACKING = 1e-7
"""The probability of a class that ranks last, at most."""
# The logit of a lacking class stays this far below the one that decides.
_MARGIN = 0.01


class ClassShares(NamedTuple):
    shares: Tensor
    """The part of the labels that each class has."""
    are_exclusive: bool
    """False where a row may have several classes, or none."""


def match_classes(
    output: Tensor, axis: int, places: list[int], count: int, are_logits: bool
) -> Tensor:
    """`output` with `count` classes along `axis`. Its own class `n` is moved to `places[n]`.

    Each other class ranks below all of its own, and has a probability that is tiny but not 0.
    """
    own = output.movedim(axis, -1).float()
    lowest = own.nan_to_num(neginf=math.inf).amin(-1, keepdim=True)
    if are_logits:
        # A fixed share of the softmax tells AUROC nothing, and a negative logit is a sigmoid's no.
        share = own.logsumexp(-1, keepdim=True) + math.log(LACKING)
        lacking = torch.minimum(share, lowest - 1).clamp(max=-1)
    else:
        lacking = (lowest / 2).clamp(torch.finfo(own.dtype).tiny, LACKING)
    matched = lacking.expand(*own.shape[:-1], count).clone()
    matched[..., places] = own
    return matched.movedim(-1, axis).contiguous()


def with_base_rates(
    matched: Tensor, axis: int, places: list[int], found: ClassShares, are_logits: bool
) -> Tensor:
    """Gives each lacking class its share of the labels as a probability, but never the answer.

    No constant has a lower cross-entropy. So a challenger gains only by what it knows of the rows,
    while a tiny probability would let one that guesses beat the champion.
    """
    given = matched.movedim(axis, -1)
    if found.are_exclusive:
        own = given[..., places] if are_logits else given[..., places].log()
        total, top = own.logsumexp(-1, keepdim=True), own.amax(-1, keepdim=True)
        odds = found.shares.clamp(min=LACKING) / found.shares[places].sum().clamp(min=LACKING)
        filled = torch.minimum(total + odds.log(), top - _MARGIN)
        filled[..., places] = own
        # Probabilities and their logarithms must add up as they did.
        filled += total - filled.logsumexp(-1, keepdim=True)
        filled = filled if are_logits else filled.exp()
    else:
        logits = found.shares.logit(LACKING).clamp(max=-_MARGIN)
        filled = (logits if are_logits else logits.sigmoid()).expand_as(given).clone()
        filled[..., places] = given[..., places]
    return filled.movedim(-1, axis).contiguous()


def count_classes(reference: ReferenceModel, count: int) -> ClassShares | None:
    """One pass over the data, without a model. None if its labels cannot be found."""
    objective, counts, total = reference.objective, torch.zeros(count, dtype=torch.float64), 0
    reader, has_labels = LabelReader(objective, None), callable(getattr(objective, "labels", None))
    are_exclusive = True
    for rows in reference.groups():
        batch = reference.batch(rows)
        given = objective.labels(batch) if has_labels else reader.read(batch, len(rows))
        if given is None:
            return None
        labels = torch.as_tensor(given).double()
        if labels.shape[1:] == (count,) and labels.max() <= 1:  # a number for each class
            are_exclusive &= bool(((labels.sum(1) - 1).abs() < 1e-3).all())
            counts, total = counts + labels.sum(0), total + len(labels)
        else:
            indices = labels[(labels >= 0) & (labels < count)].long()  # the others are ignored
            counts, total = counts + indices.bincount(minlength=count), total + len(indices)
    return ClassShares((counts / total).float(), are_exclusive) if total else None
