"""A part of the queries is ranked among all documents, for an interval and for a slice."""

from types import SimpleNamespace

import pytest
import torch

from tests.registry.comparison.pairs import decide_on
from trainrelay.evaluation.scores import Batch
from trainrelay.export.reference_model import Row
from trainrelay.model_zoo.embedding.objective import InBatchNegatives

PAIRS = 200
NUMBERS = torch.arange(2 * PAIRS) // 2
IS_QUERY = torch.arange(2 * PAIRS) % 2 == 0
RAW = [{"pair": int(each), "topic": "rare" if each < 40 else "common"} for each in NUMBERS]


def vectors(width, noise):
    """A query and its document lie around one point."""
    return torch.randn(PAIRS, width)[NUMBERS] + noise * torch.randn(2 * PAIRS, width)


def reciprocal_ranks(given):
    unit = torch.nn.functional.normalize(given)
    similarities = unit[IS_QUERY] @ unit[~IS_QUERY].T
    return 1 / (similarities >= similarities.diag()[:, None]).sum(1)


def decision(new, old, size=64, **promote):
    def batches():
        for number, rows in enumerate(torch.arange(2 * PAIRS).split(size)):
            keys = {"query_key": NUMBERS[rows], "positive_key": NUMBERS[rows] + PAIRS}
            shared = SimpleNamespace(
                rows=[Row(each, None) for each in rows.tolist()], raw=[RAW[each] for each in rows]
            )
            yield Batch(number, {"is_query": IS_QUERY[rows], **keys}, shared)

    outputs = {"embedding": new}, {"embedding": old}
    return decide_on(InBatchNegatives(), *outputs, batches(), "mrr max", **promote)


@pytest.mark.parametrize("size", [7, 400])
def test_a_slice_is_ranked_among_all_documents_whatever_the_vectors_size(size):
    torch.manual_seed(0)
    new, old = vectors(24, torch.where(NUMBERS < 40, 3, 0.5)[:, None]), vectors(8, 0.5)
    found = decision(new, old, size, group_by="pair", slices="topic")
    ranks = reciprocal_ranks(new), reciprocal_ranks(old)
    assert found.details["gain"] == pytest.approx(float((ranks[0] - ranks[1]).mean()), abs=1e-6)
    rare = found.details["slices"][0]
    assert found.details["gain"] > 0 and not found.promoted and rare["value"] == "rare"
    expected = [float(each[:40].mean()) for each in ranks]
    assert [rare["challenger"], rare["champion"]] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("group_by", ["pair", None])
def test_the_interval_covers_no_gain_as_often_as_it_says(group_by):
    torch.manual_seed(0)
    covered = 0
    for seed in range(40):
        equals = vectors(8, 0.6), vectors(8, 0.6)
        found = decision(*equals, 400, seed=seed, confidence=0.95, group_by=group_by)
        low, high = found.details["gain_interval"]
        covered += low < 0 < high
    assert 31 <= covered < 40
