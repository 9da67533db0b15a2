"""How well each query finds its positives among all the documents of the validation set."""

from typing import Any

import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor

# Equal texts differ by this much when they are padded otherwise.
_TIE = 1e-6
_SIMILARITIES_AT_ONCE = 1 << 24
_TOP = (1, 10)


def pair_keys(query_keys: Any, positive_keys: Any) -> Any:
    """One number for two texts in this order, from arrays or tensors of their 63-bit hashes."""
    return (query_keys >> 1) ^ positive_keys


class MeanReciprocalRank(torchmetrics.Metric):
    """Ranks by cosine. A text counts once, however often it recurs, and a tie counts against."""

    higher_is_better = True
    shared_states = ("documents", "document_keys")
    """A part of the queries, such as a promotion's slice, is still ranked against all of these."""

    queries: list[Tensor]
    query_keys: list[Tensor]
    documents: list[Tensor]
    document_keys: list[Tensor]
    """For each document, the key of a query that it answers, and its own."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("queries", "query_keys", *self.shared_states):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, vectors: Tensor, is_query: Tensor, query: Tensor, positive: Tensor) -> None:
        """Each vector is of one side of a pair, whose keys are `query` and `positive`."""
        vectors = F.normalize(vectors.float(), dim=1)
        self.queries.append(vectors[is_query])
        self.query_keys.append(query[is_query])
        self.documents.append(vectors[~is_query])
        self.document_keys.append(torch.stack([query, positive], dim=1)[~is_query])

    def compute(self) -> dict[str, Tensor]:
        ranks = self._ranks() if self.queries and self.documents else torch.zeros(0)
        # A NaN stays one, so that a model that has diverged is never the best.
        found = {f"accuracy_at_{k}": ((ranks <= k) + 0 * ranks).mean() for k in _TOP}
        return {"mrr": ranks.reciprocal().mean(), **found}

    def _ranks(self) -> Tensor:
        """Of each query's best positive. A query with none among the documents has no rank."""
        answered, own = torch.cat(self.document_keys).unbind(1)
        document_keys, documents = _distinct(own, torch.cat(self.documents))
        query_keys, queries = _distinct(torch.cat(self.query_keys), torch.cat(self.queries))
        asked = torch.isin(answered, query_keys)
        rows = torch.searchsorted(query_keys, answered[asked])
        columns = torch.searchsorted(document_keys, own[asked])
        ranks, size = [], max(1, _SIMILARITIES_AT_ONCE // max(1, len(documents)))
        for start in range(0, len(queries) if len(rows) else 0, size):
            similarities = queries[start : start + size] @ documents.T
            is_positive = torch.zeros_like(similarities, dtype=torch.bool)
            here = (start <= rows) & (rows < start + size)
            is_positive[rows[here] - start, columns[here]] = True
            best = similarities.masked_fill(~is_positive, -torch.inf).amax(1, keepdim=True)
            # A query that is another pair's positive would always find itself first.
            is_rival = ~is_positive & (query_keys[start : start + size, None] != document_keys)
            rank = 1 + ((similarities >= best - _TIE) & is_rival).sum(1).double()
            ranks.append(
                rank.masked_fill(similarities.isnan().any(1), torch.nan)[is_positive.any(1)]
            )
        return torch.cat(ranks) if ranks else torch.zeros(0)


def _distinct(keys: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The keys in rising order, each with the first of its vectors."""
    in_order, order = keys.sort(stable=True)
    distinct = in_order.unique_consecutive()
    return distinct, vectors[order[torch.searchsorted(in_order, distinct)]]
