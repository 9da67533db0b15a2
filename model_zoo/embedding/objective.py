"""Each query is to pick its own positive among those of the whole batch."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn

from trainrelay.errors import RecipeError
from trainrelay.model_zoo.embedding.retrieval import MeanReciprocalRank, pair_keys

Batch = Mapping[str, Any]


class InBatchNegatives:
    """Cross-entropy over the cosines times `scale`, as in MultipleNegativesRankingLoss."""

    def __init__(self, scale: float = 20.0) -> None:
        if not scale > 0:
            raise RecipeError(f"the objective's scale must be above 0, not {scale}")
        self.scale = scale

    def inputs(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), dict(batch["text" if "text" in batch else "query"])

    def embed(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        vectors = {side: model(**batch[side])["embedding"] for side in ("query", "positive")}
        return vectors | {key: batch[key] for key in ("query_key", "positive_key", "known_pairs")}

    def whole_batch_loss(self, embedded: Mapping[str, Tensor]) -> Tensor:
        queries, positives = (F.normalize(embedded[side], dim=1) for side in ("query", "positive"))
        logits = (self.scale * queries @ positives.T).masked_fill(
            _not_negative(embedded), -torch.inf
        )
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    def metrics(self) -> dict[str, torchmetrics.Metric]:
        return {"mrr": MeanReciprocalRank()}

    def score(self, metrics: dict[str, torchmetrics.Metric], outputs: Any, batch: Batch) -> None:
        keys = batch["query_key"], batch["positive_key"]
        metrics["mrr"].update(outputs["embedding"], batch["is_query"], *keys)


def _not_negative(embedded: Mapping[str, Tensor]) -> Tensor:
    """Where another row's positive is the query itself, or a text that the table pairs it with."""
    queries, positives = embedded["query_key"][:, None], embedded["positive_key"]
    pairs = pair_keys(queries, positives)
    known = torch.cat([pairs.diagonal(), embedded["known_pairs"].flatten()])
    return (torch.isin(pairs, known) | (queries == positives)).fill_diagonal_(False)
