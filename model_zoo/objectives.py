"""Objectives: what a batch means, its loss, and how outputs are scored."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn
from torchmetrics.classification import BinaryF1Score

from trainrelay import tree
from trainrelay.errors import DataError, RecipeError, suggestion
from trainrelay.model_zoo._metrics.class_metrics import ClassMetric, MacroAuroc, MacroF1
from trainrelay.model_zoo._metrics.confusion_matrix import ConfusionMatrix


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
        if type(outputs) is Tensor:
            return outputs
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
        if isinstance(batch, (list, tuple)) and len(batch) > 1:
            return list(batch)
        if isinstance(batch, Mapping) and "labels" in batch:
            return [{key: batch[key] for key in batch if key != "labels"}, batch["labels"]]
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
        return self._cross_entropy(self.predict(model, batch), self.labels(batch))

    def weight(self, batch: Any) -> int:
        """How many labels are not ignored."""
        labels = self.labels(batch)
        if labels.is_floating_point():
            return len(labels) * labels.shape[2:].numel()
        return int((labels.long() != self.ignore_index).sum())

    def metrics(self) -> dict[str, torchmetrics.Metric]:
        by_class = {} if self._has_own_score() else {"f1": MacroF1(), "auroc": MacroAuroc()}
        return {"accuracy": MeanScore(), "loss": MeanError(), **by_class}

    def score(self, metrics: dict[str, torchmetrics.Metric], outputs: Any, batch: Any) -> None:
        logits, labels = self._logits_and_labels(outputs, batch)
        counted = labels != self.ignore_index
        losses = F.cross_entropy(logits, labels, reduction="none", ignore_index=self.ignore_index)
        metrics["accuracy"].update((logits.argmax(1) == labels)[counted])
        metrics["loss"].update(losses[counted])
        if by_class := [each for each in metrics.values() if isinstance(each, ClassMetric)]:
            rows = logits.movedim(1, -1)[counted], labels[counted]
            for metric in by_class:
                metric.update(*rows)

    def plots(self) -> dict[str, Any]:
        return {} if self._has_own_score() else {"confusion_matrix": ConfusionMatrix(self._rows)}

    def _has_own_score(self) -> bool:
        """Such a subclass may read the outputs in another way, or have an `f1` of its own."""
        return type(self).score is not Classification.score

    def _logits_and_labels(self, outputs: Any, batch: Any) -> tuple[Tensor, Tensor]:
        logits, labels = self.predictions(outputs).float(), self.labels(batch)
        self._check(logits, labels)
        return logits, labels.argmax(1) if labels.is_floating_point() else labels.long()

    def _rows(self, outputs: Any, batch: Any) -> tuple[Tensor, Tensor]:
        logits, labels = self._logits_and_labels(outputs, batch)
        counted = labels != self.ignore_index
        return logits.movedim(1, -1)[counted], labels[counted]

    def _check(self, logits: Tensor, labels: Tensor) -> None:
        floats = labels.is_floating_point()
        # torch would take one number a sample for a single sample's classes, and train on that.
        if logits.ndim < 2 or (floats and (labels.shape != logits.shape or logits.shape[1] == 1)):
            raise DataError(
                f"{type(self).__name__} needs an output for each class, and labels that are whole "
                f"numbers or a probability for each class. The output is {tree.describe(logits)}, "
                f"and the labels are {tree.describe(labels)}. To predict numbers, or a yes or no "
                "for each output, add `objective: {target: trainrelay.model_zoo.objectives:"
                "Regression}`, or MultiLabel"
            )

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        self._check(logits, labels)
        if labels.is_floating_point():
            return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        labels = labels.long()
        loss = F.cross_entropy(
            logits, labels, label_smoothing=self.label_smoothing, ignore_index=self.ignore_index
        )
        if loss.is_cpu and not math.isnan(loss.item()):  # A GPU would make this wait.
            return loss
        # The mean of no labels is NaN, although its gradient is 0.
        return loss.where((labels != self.ignore_index).any(), 0)


class Mixup(Classification):
    """Classification, trained on blends of two samples of the batch. Validation sees no blend."""

    def __init__(
        self, alpha: float = 0.2, label_smoothing: float = 0.0, ignore_index: int = -100
    ) -> None:
        super().__init__(label_smoothing, ignore_index)
        if alpha < 0:
            raise RecipeError(f"Mixup's alpha must be 0 (no mixing) or more, not {alpha}")
        self.alpha = alpha

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if not self.alpha:
            return super().loss(model, batch)
        inputs, labels = self.inputs(batch), self.labels(batch)
        if not all(tensor.is_floating_point() for tensor in tree.tensors(inputs)):
            raise DataError(
                "Mixup can only blend floating-point inputs, and this batch has others (token "
                "ids, or images as bytes); convert them, or use Classification"
            )
        share = float(torch.distributions.Beta(self.alpha, self.alpha).sample())
        args, kwargs = tree.map_tensors(lambda own: own.roll(1, 0).lerp(own, share), inputs)
        logits = self.predictions(model(*args, **kwargs))
        own, other = (self._cross_entropy(logits, each) for each in (labels, labels.roll(1, 0)))
        return share * own + (1 - share) * other


class MeanIoU(torchmetrics.Metric):
    """Intersection over union, averaged over the classes that occur or are predicted.

    torchmetrics' own takes pixels times classes squared of memory under deterministic algorithms.
    """

    higher_is_better = True
    intersection: Tensor
    union: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        for name in ("intersection", "union"):
            self.add_state(name, torch.zeros(classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, labels: Tensor) -> None:
        right, guessed, present = (
            pixels.bincount(minlength=len(self.union))
            for pixels in (labels[predicted == labels], predicted, labels)
        )
        self.intersection += right
        self.union += guessed + present - right

    def compute(self) -> Tensor:
        return (self.intersection / self.union)[self.union > 0].mean()


class Segmentation(Classification):
    """A class for every pixel: logits are (batch, class, height, width)."""

    def __init__(self, classes: int, label_smoothing: float = 0.0, ignore_index: int = 255) -> None:
        super().__init__(label_smoothing, ignore_index)
        self.classes = classes

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        labels = self.labels(batch).long()
        # torch's own mean is NaN for a batch with no labelled pixel.
        losses = F.cross_entropy(
            self.predict(model, batch),
            labels,
            reduction="none",
            label_smoothing=self.label_smoothing,
            ignore_index=self.ignore_index,
        )
        return losses.sum() / (labels != self.ignore_index).sum().clamp(min=1)

    def weight(self, batch: Any) -> int:
        return int((self.labels(batch).long() != self.ignore_index).sum())

    def metrics(self) -> dict[str, torchmetrics.Metric]:
        return {"miou": MeanIoU(self.classes), **super().metrics()}

    def score(self, metrics: dict[str, torchmetrics.Metric], outputs: Any, batch: Any) -> None:
        super().score(metrics, outputs, batch)
        labels = self.labels(batch).long()
        counted = labels != self.ignore_index
        metrics["miou"].update(self.predictions(outputs).argmax(1)[counted], labels[counted])

    def align(
        self, outputs: Any, batch: Any, inputs: Sequence[Tensor], classes: Sequence[int]
    ) -> Any:
        """The outputs of a version that saw `inputs`, on the pixels of `batch`."""
        logits, size = self.predictions(outputs), self.labels(batch).shape[-2:]
        if logits.shape[-2:] == size:
            return outputs
        stretched = F.interpolate(logits.float(), size, mode="bilinear")
        return tree.map_tensors(lambda each: stretched if each is logits else each, outputs)


class _Elementwise(Supervised):
    """One output for each number in the labels."""

    def weight(self, batch: Any) -> int:
        return self.labels(batch).numel()

    def _pair(self, outputs: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        labels = self.labels(batch)
        # Left to broadcasting, (N, 1) against (N,) would compare every row with every other.
        if outputs.squeeze().shape != labels.squeeze().shape:
            raise DataError(
                f"{type(self).__name__} needs one label for each output, but the model returned "
                f"shape {list(outputs.shape)} and the labels have shape {list(labels.shape)}"
            )
        return outputs.float(), labels.reshape_as(outputs).float()


class RootMeanError(MeanError):
    def compute(self) -> Tensor:
        return super().compute().sqrt()


class Regression(_Elementwise):
    """One or more real numbers for each sample."""

    def __init__(self, loss: str = "mse") -> None:
        losses: dict[str, Any] = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.huber_loss}
        if loss not in losses:
            raise RecipeError(f"Regression has no loss {loss!r}{suggestion(loss, losses)}")
        self._loss: Callable[[Tensor, Tensor], Tensor] = losses[loss]

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self._loss(*self._pair(self.predict(model, batch), batch))

    def metrics(self) -> dict[str, torchmetrics.Metric]:
        return {"rmse": RootMeanError(), "mae": MeanError()}

    def score(self, metrics: dict[str, torchmetrics.Metric], outputs: Any, batch: Any) -> None:
        predicted, labels = self._pair(self.predictions(outputs), batch)
        errors = predicted.double() - labels
        metrics["rmse"].update(errors.square())
        metrics["mae"].update(errors.abs())


class MultiLabel(_Elementwise):
    """Any number of classes for each sample: labels are rows of 0 and 1."""

    def __init__(self, threshold: float = 0.5) -> None:
        self.threshold = threshold

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        logits, labels = self._pair(self.predict(model, batch), batch)
        return F.binary_cross_entropy_with_logits(logits, labels)

    def metrics(self) -> dict[str, torchmetrics.Metric]:
        return {"f1": BinaryF1Score(), "loss": MeanError()}

    def score(self, metrics: dict[str, torchmetrics.Metric], outputs: Any, batch: Any) -> None:
        logits, labels = self._pair(self.predictions(outputs), batch)
        # Decided here: torchmetrics takes logits that all lie in [0, 1] for probabilities.
        metrics["f1"].update((logits.sigmoid() > self.threshold).long(), (labels > 0.5).long())
        metrics["loss"].update(F.binary_cross_entropy_with_logits(logits, labels, reduction="none"))
