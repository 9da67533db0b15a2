"""TabM (Gorishniy and others, 2025): an ensemble of small MLPs that share most of their weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn

from trainrelay.model_zoo.objectives import Classification, Regression
from trainrelay.model_zoo.processors.tabular import LIMIT, count_numbers


class PiecewiseLinear(nn.Module):
    """Learns a curve for each number, so that the MLP can follow steps and bends as trees do."""

    edges: Tensor

    def __init__(self, numbers: int, bins: int = 16, curves: int = 4) -> None:
        super().__init__()
        self.register_buffer("edges", torch.linspace(-LIMIT, LIMIT, bins + 1)[:-1])
        self.bin_width = 2 * LIMIT / bins
        # Each curve starts flat, so a small table is not fitted too closely.
        self.weight = nn.Parameter(torch.zeros(numbers, bins, curves))
        self.width = numbers * (1 + curves)

    def forward(self, numbers: Tensor) -> Tensor:
        filled = ((numbers[..., None] - self.edges) / self.bin_width).clamp(0, 1) - 0.5
        curves = (filled.transpose(0, 1) @ self.weight).transpose(0, 1)
        return torch.cat([numbers, curves.flatten(1)], 1)


class CategoryEmbedding(nn.Module):
    """A vector for each category. Index 0, a rare or unseen one, gives zeros."""

    offsets: Tensor

    def __init__(self, sizes: Sequence[int], width: int = 8) -> None:
        super().__init__()
        self.register_buffer("offsets", torch.tensor([0, *sizes[:-1]]).cumsum(0))
        self.weight = nn.Parameter(torch.randn(1 + sum(sizes), width) * 0.1)
        self.width = len(sizes) * width

    def forward(self, categories: Tensor) -> Tensor:
        vectors = F.embedding(categories + self.offsets, self.weight)
        return (vectors * (categories > 0)[..., None]).flatten(1)


class TabM(nn.Module):
    """Gives log probabilities, or a value in the target's units.

    In training mode the output has a last axis of `members`, since each learns by itself.
    """

    def __init__(
        self,
        columns: Sequence[Mapping[str, Any]],
        target: Mapping[str, Any],
        members: int = 8,
        width: int = 128,
        depth: int = 2,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.embeddings = nn.ModuleDict()
        if numbers := count_numbers(columns):
            self.embeddings["numbers"] = PiecewiseLinear(numbers)
        if sizes := [len(each["categories"]) for each in columns if "categories" in each]:
            self.embeddings["categories"] = CategoryEmbedding(sizes)
        features = sum(each.width for each in self.embeddings.values())  # type: ignore[misc]
        # The members differ only in how they scale the features, and in their heads.
        self.member_scales = nn.Parameter(torch.randn(members, features).sign())
        self.layers = nn.Sequential()
        for size in [features, *[width] * (depth - 1)]:
            self.layers.extend([nn.Linear(size, width), nn.ReLU(), nn.Dropout(dropout)])
        self.classifies = "classes" in target
        outputs, bound = len(target["classes"]) if self.classifies else 1, width**-0.5
        self.heads = nn.Parameter(torch.empty(members, width, outputs).uniform_(-bound, bound))
        self.head_bias = nn.Parameter(torch.zeros(members, 1, outputs))
        self.mean, self.scale = target.get("mean", 0.0), target.get("scale", 1.0)

    def forward(self, numbers: Tensor | None = None, categories: Tensor | None = None) -> Tensor:
        given = {"numbers": numbers, "categories": categories}
        features = torch.cat([embed(given[name]) for name, embed in self.embeddings.items()], 1)
        hidden = self.layers(features * self.member_scales[:, None])
        outputs: Tensor = (hidden @ self.heads + self.head_bias).permute(1, 2, 0).float()
        if not self.classifies:
            values: Tensor = outputs * self.scale + self.mean
            return values if self.training else values.mean(2)
        if self.training:
            return outputs
        return outputs.log_softmax(1).logsumexp(2).log_softmax(1)


class _MemberClassification(Classification):
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        logits = torch.atleast_3d(self.predict(model, batch))
        # torch has no deterministic cross-entropy on CUDA for more than two axes.
        labels = self.labels(batch).repeat_interleave(logits.shape[2])
        return self._cross_entropy(logits.transpose(1, 2).flatten(0, 1), labels)

    def metrics(self) -> dict[str, torchmetrics.Metric]:
        """The loss comes first, and so is monitored: on a small table, accuracy often ties."""
        metrics = super().metrics()
        return {"loss": metrics["loss"], **metrics}


class _MemberRegression(Regression):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        errors = self.predict(model, batch).flatten(1) - self.labels(batch)[:, None]
        return (errors / self.scale).square().mean()


def objective(target: Mapping[str, Any]) -> Classification | Regression:
    """The mean of the members' own losses. The metrics are those of the ensemble."""
    return _MemberClassification() if "classes" in target else _MemberRegression(target["scale"])
