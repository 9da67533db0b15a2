"""How far a candidate's outputs are from the full-precision file's, whatever the metric says."""

import torch
from torch import Tensor

# An answer that is a number has changed if it has moved by this share of the batch's mean size.
_MOVED = 0.01


def changed_answers(wanted: Tensor, got: Tensor, labels: Tensor | None = None) -> Tensor:
    """For each answer in an output, whether it is another. The labels tell what an answer is."""
    if wanted.shape != got.shape:
        return torch.ones(max(len(wanted) if wanted.ndim else 1, 1), dtype=torch.bool)
    if not wanted.is_floating_point():
        return got != wanted
    if labels is not None and labels.numel() == wanted.numel():
        if ((labels == 0) | (labels == 1)).all():
            are_probabilities = ((wanted >= 0) & (wanted <= 1)).all()
            threshold = 0.5 if are_probabilities else 0.0
            return (got > threshold) != (wanted > threshold)
    elif wanted.ndim > 1 and wanted.shape[axis := _class_axis(wanted, labels)] > 1:
        return got.argmax(axis) != wanted.argmax(axis)
    return (got - wanted).abs() > _MOVED * wanted.abs().mean()


def sums_of_squares(wanted: Tensor, got: Tensor) -> Tensor:
    """Of the errors, of the wanted values, and of ones. Only finite floats count."""
    if wanted.shape != got.shape or not wanted.is_floating_point():
        return torch.zeros(3, dtype=torch.float64)
    finite = wanted.isfinite()
    parts = (got - wanted).where(finite, 0), wanted.where(finite, 0), finite
    return torch.stack([each.double().square().sum() for each in parts])


def _class_axis(scores: Tensor, labels: Tensor | None) -> int:
    fits_labels = labels is not None and labels.shape[1:] == scores.shape[2:]
    return 1 if fits_labels or scores.ndim > 3 else -1
