"""The loss of a causal language model, on the tokens that it is to write."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn

from trainrelay.model_zoo.objectives import MeanError, MeanScore

IGNORED = -100

Batch = Mapping[str, Tensor]


class TokenAccuracy(MeanScore):
    jumps_with_rounding = True


class NextToken:
    """Batches have `input_ids`, `attention_mask` and `labels`, as transformers takes them.

    A label is the token at its own position, or -100 where that token does not count.
    """

    def inputs(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = {name: batch[name] for name in ("input_ids", "attention_mask")}
        # The head is the largest layer of a small model, and a prompt needs none of it.
        return (), {**given, "logits_to_keep": _scored_positions(batch)}

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, labels = _logits_and_labels(model(**self.inputs(batch)[1]), batch)
        return F.cross_entropy(logits, labels, reduction="sum") / max(1, len(labels))

    def weight(self, batch: Batch) -> int:
        return int((batch["labels"][:, 1:] != IGNORED).sum())

    def metrics(self) -> dict[str, torchmetrics.Metric]:
        return {"loss": MeanError(), "accuracy": TokenAccuracy()}

    def score(self, metrics: dict[str, torchmetrics.Metric], outputs: Any, batch: Batch) -> None:
        logits, labels = _logits_and_labels(outputs, batch)
        metrics["loss"].update(F.cross_entropy(logits, labels, reduction="none"))
        metrics["accuracy"].update(logits.argmax(1) == labels)


def _scored_positions(batch: Batch) -> Tensor:
    """Where the next token of any row counts."""
    return (batch["labels"][:, 1:] != IGNORED).any(0).nonzero()[:, 0]


def _logits_and_labels(outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """One row for each token that counts."""
    logits, positions = outputs.logits, _scored_positions(batch)
    if logits.shape[1] != len(positions):  # A few models ignore logits_to_keep.
        logits = logits[:, positions]
    labels = batch["labels"][:, positions + 1]
    counted = labels != IGNORED
    return logits[counted].float(), labels[counted]
