"""Objectives: what a batch means, its loss, and how outputs are scored."""

from collections.abc import Mapping
from typing import Any

import torch
import torchmetrics
from torch import Tensor, nn
from torch.nn import functional

from trainrelay.errors import DataError


class Mean(torchmetrics.Metric):
    """The mean of every value given. Unlike torchmetrics' own, it does not drop NaN."""

    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, values: Tensor) -> None:
        self.total += values.sum(dtype=torch.float64)
        self.count += values.numel()

    def compute(self) -> Tensor:
        return self.total / self.count


class MeanScore(Mean):
    higher_is_better = True


class MeanError(Mean):
    higher_is_better = False


class Supervised:
    """Batches that are `(input, ..., label)`, or mappings with `labels`."""

    def inputs(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        *given, _ = self._parts(batch)
        if len(given) == 1 and isinstance(batch, Mapping):
            return (), dict(given[0])
        return tuple(given), {}

    def labels(self, batch: Any) -> Tensor:
        labels: Tensor = self._parts(batch)[-1]
        return labels

    def predictions(self, outputs: Any) -> Tensor:
        """The outputs themselves, their `logits`, or the first of several."""
        if isinstance(outputs, Mapping):
            outputs = outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
        elif hasattr(outputs, "logits"):
            outputs = outputs.logits
        elif isinstance(outputs, list | tuple):
            outputs = outputs[0]
        if not isinstance(outputs, Tensor):
            raise DataError(
                f"{type(self).__name__} needs a model that returns a tensor, or something with "
                f"logits, not {type(outputs).__name__}; give the recipe an objective of your own"
            )
        return outputs

    def predict(self, model: nn.Module, batch: Any) -> Tensor:
        args, kwargs = self.inputs(batch)
        return self.predictions(model(*args, **kwargs))

    def _parts(self, batch: Any) -> list[Any]:
        if isinstance(batch, Mapping) and "labels" in batch:
            return [{key: batch[key] for key in batch if key != "labels"}, batch["labels"]]
        if isinstance(batch, list | tuple) and len(batch) > 1:
            return list(batch)
        found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
        raise DataError(
            f"{type(self).__name__} needs (input, label) batches, or mappings with 'labels', but "
            f"got {found}; change the data set, or give the recipe an objective of your own"
        )


class Classification(Supervised):
    """Cross-entropy over dimension 1. Labels are class indices, or probabilities (from mixup)."""

    def __init__(self, label_smoothing: float = 0.0, ignore_index: int = -100) -> None:
        self.label_smoothing = label_smoothing
        self.ignore_index = ignore_index

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        labels = self.labels(batch)
        if labels.is_floating_point():
            return functional.cross_entropy(
                self.predict(model, batch), labels, label_smoothing=self.label_smoothing
            )
        return functional.cross_entropy(
            self.predict(model, batch),
            labels.long(),
            label_smoothing=self.label_smoothing,
            ignore_index=self.ignore_index,
        )

    def metrics(self) -> dict[str, torchmetrics.Metric]:
        return {"accuracy": MeanScore(), "loss": MeanError()}

    def score(self, metrics: dict[str, torchmetrics.Metric], outputs: Any, batch: Any) -> None:
        logits, labels = self.predictions(outputs).float(), self.labels(batch)
        labels = labels.argmax(1) if labels.is_floating_point() else labels.long()
        counted = labels != self.ignore_index
        losses = functional.cross_entropy(
            logits, labels, reduction="none", ignore_index=self.ignore_index
        )
        metrics["accuracy"].update((logits.argmax(1) == labels)[counted])
        metrics["loss"].update(losses[counted])
