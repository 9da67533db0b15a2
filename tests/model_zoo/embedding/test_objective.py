"""The loss with in-batch negatives, and the ranks over the whole validation set."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from tests.model_zoo.embedding.saved import write_pairs
from trainrelay.model_zoo.embedding import retrieval
from trainrelay.model_zoo.embedding.objective import InBatchNegatives
from trainrelay.model_zoo.embedding.pairs import Pairs, prepare


def test_repeated_texts_are_no_negatives(tmp_path):
    texts = ["a x", "b X", "a y", "c z", "z w", "d v", "d w"]
    rows = [dict(zip(("query", "positive"), each.split(), strict=True)) for each in texts]
    for name in ("train", "val"):
        write_pairs(tmp_path / f"{name}.jsonl", rows)
    data = Pairs(tmp_path, prepare(tmp_path)["train"])
    batch = default_collate([data[n] for n in range(6)])  # d's other positive is w, all the same.
    queries, positives = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    cosines = F.normalize(queries) @ F.normalize(positives).T
    rivals = [[3, 4, 5], [2, 3, 4, 5], [3, 4, 5], [0, 1, 2, 4, 5], [0, 1, 2, 5], [0, 1, 2, 3]]
    losses = [-(20 * cosines[n, [n, *own]]).log_softmax(0)[0] for n, own in enumerate(rivals)]
    loss = InBatchNegatives().whole_batch_loss(batch | {"query": queries, "positive": positives})
    torch.testing.assert_close(loss, sum(losses) / 6)


def figures(vectors, pairs, batch_size):
    keys = torch.tensor(pairs).repeat_interleave(2, 0)
    is_query = torch.arange(len(keys)) % 2 == 0
    own, metric = vectors[torch.tensor(pairs).flatten()], retrieval.MeanReciprocalRank()
    for rows in torch.arange(len(keys)).split(batch_size):
        metric.update(own[rows], is_query[rows], *keys[rows].T)
    return {name: float(value) for name, value in metric.compute().items()}


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_ranks_are_among_all_distinct_positives(monkeypatch, batch_size):
    monkeypatch.setattr(retrieval, "_SIMILARITIES_AT_ONCE", 300)
    draw, vectors = random.Random(0), torch.randn(60, 5, generator=torch.Generator().manual_seed(0))
    pairs = [(draw.randrange(40), draw.randrange(20, 60)) for _ in range(70)]
    ranks = []
    for query in {query for query, _ in pairs}:
        documents = {each for _, each in pairs if each != query or (query, each) in pairs}
        order = sorted(documents, key=lambda d: -F.cosine_similarity(*vectors[[query, d]], dim=0))
        ranks.append(next(n for n, each in enumerate(order, 1) if (query, each) in pairs))
    expected = {f"accuracy_at_{k}": sum(rank <= k for rank in ranks) / len(ranks) for k in (1, 10)}
    expected["mrr"] = sum(1 / rank for rank in ranks) / len(ranks)
    assert figures(vectors, pairs, batch_size) == pytest.approx(expected)


def test_a_model_that_has_collapsed_or_diverged_is_not_the_best():
    pairs, vectors = [(n, n + 4) for n in range(4)], torch.ones(8, 3)
    assert figures(vectors, pairs, 3)["mrr"] == 1 / 4
    vectors[5] = torch.nan
    assert all(map(math.isnan, figures(vectors, pairs, 3).values()))
