"""Macro F1 and AUROC, from counts whose size does not depend on the number of rows.

torchmetrics' own must be told the number of classes, which a default objective does not know. Its
AUROC keeps every row, or spaces its thresholds evenly, which ties all confident answers.
"""

import math

import torch
import torchmetrics
from torch import Tensor

MAX_AUROC_CLASSES = 4096
"""With more, as a language model has, AUROC is NaN. Each class takes 16 kB."""

_BINS = 1024
# Bins are evenly spaced up to log-odds of about _KNEE, and then each is 1.5% wider than the last.
_KNEE, _MAX_LOG_ODDS = 0.1, 100.0
_BINS_PER_UNIT = (_BINS - 1) / 2 / math.asinh(_MAX_LOG_ODDS / _KNEE)
_LOGITS_AT_ONCE = 1 << 20


class ClassMetric(torchmetrics.Metric):
    """A mean over classes. `update` takes logits (rows, classes), and each row's class index."""

    higher_is_better = True
    jumps_with_rounding = True
    """One tie that breaks the other way can move it far, if that row's class is rare."""
    counts: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros((0, *shape), dtype=torch.int64), dist_reduce_fx="sum")

    def compute(self) -> Tensor:
        return self._by_class().nanmean()

    def _by_class(self) -> Tensor:
        """NaN for a class that has no value."""
        raise NotImplementedError

    def _grow(self, classes: int) -> None:
        if (added := classes - len(self.counts)) > 0:
            zeros = self.counts.new_zeros((added, *self.counts.shape[1:]))
            self.counts = torch.cat([self.counts, zeros])


class MacroF1(ClassMetric):
    """Over the classes that occur or are predicted, as in scikit-learn."""

    def __init__(self) -> None:
        super().__init__(3)

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self._grow(logits.shape[1])
        predicted = logits.argmax(1)
        kinds = labels[predicted == labels], predicted, labels
        self.counts += torch.stack([each.bincount(minlength=len(self.counts)) for each in kinds], 1)

    def _by_class(self) -> Tensor:
        right, guessed, present = self.counts.double().unbind(1)
        return 2 * right / (guessed + present)


class MacroAuroc(ClassMetric):
    """Each class against the rest, over the classes that some rows have and others do not.

    It counts each class's scores in a histogram, and two scores in one bin are a tie.
    """

    def __init__(self) -> None:
        super().__init__(2, _BINS)

    def update(self, logits: Tensor, labels: Tensor) -> None:
        if (classes := logits.shape[1]) > MAX_AUROC_CLASSES:
            return
        self._grow(classes)
        indices, rows = torch.arange(classes, device=logits.device), _LOGITS_AT_ONCE // classes
        for part, own in zip(logits.split(rows), labels.split(rows), strict=True):
            cells = ((2 * indices + (own[:, None] == indices)) * _BINS + _bins(part)).flatten()
            self.counts.view(-1).index_add_(0, cells, self.counts.new_ones(len(cells)))

    def _by_class(self) -> Tensor:
        others, own = self.counts.double().unbind(1)
        # In integers: under train.deterministic, CUDA may refuse a running sum of floats.
        beaten = self.counts[:, 0].cumsum(1) - others / 2
        return (own * beaten).sum(1) / (own.sum(1) * others.sum(1))


def _bins(logits: Tensor) -> Tensor:
    """Orders each class's probabilities by their log-odds, which do not round to 0 or 1."""
    best, top = logits.detach().max(1, keepdim=True)
    shifted = logits.detach() - best
    shares = shifted.exp().scatter_(1, top, 0)
    below_top = shares.sum(1, keepdim=True)
    rest = (below_top + 1 - shares).scatter_(1, top, below_top)
    # A model that knows nothing yet is then at 0, where the bins are narrowest.
    log_odds = shifted - (rest / max(1, logits.shape[1] - 1)).log()
    bins = (log_odds / _KNEE).asinh_() * _BINS_PER_UNIT + _BINS / 2
    return bins.nan_to_num_(0).clamp_(0, _BINS - 1).long()
