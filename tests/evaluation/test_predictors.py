"""The one pass that computes metrics."""

import pytest
import torch
from torchmetrics import MeanAbsoluteError, PearsonCorrCoef, SpearmanCorrCoef

from trainrelay.errors import DataError
from trainrelay.evaluation.scores import Batch, Predictor, score_predictors

ROWS = list(torch.randn(6, 2, 5, generator=torch.Generator().manual_seed(0)))
"""Six batches, each of five inputs and their targets."""


class Careless:
    """An objective that hands out the same metrics every time, and changes the batch."""

    def __init__(self):
        self.same = {
            "sums": MeanAbsoluteError(),
            "moments": PearsonCorrCoef(),
            "lists": SpearmanCorrCoef(),
        }

    def metrics(self):
        return self.same

    def score(self, metrics, outputs, batch):
        batch[1] += 1
        for metric in metrics.values():
            metric.update(outputs, batch[1])


class Times(Predictor):
    def __init__(self, factor):
        self.factor = factor

    def predict(self, batch):
        return self.factor * batch.data[0]


def score(factors, rows=ROWS, blocks=None):
    blocks = blocks or [0] * len(rows)
    batches = (Batch(n, each.clone(), block=blocks[n]) for n, each in enumerate(rows))
    return score_predictors([*map(Times, factors)], batches, Careless())


def metrics_of(rows):
    return pytest.approx(score([1], rows)[0].compute(), rel=1e-5)


def test_predictors_that_share_a_pass_score_as_they_do_alone():
    together = [each.compute() for each in score([1, -2])]
    assert together == [score([factor])[0].compute() for factor in (1, -2)]
    assert together[0] != together[1]


@pytest.mark.parametrize(
    ("chosen", "batches"),
    [
        (None, [0, 1, 2, 3, 4, 5]),
        ([1], [1, 4]),
        ([0, 2], [0, 3, 2, 5]),
        ([2, 0, 2], [2, 5, 0, 3, 2, 5]),
    ],
    ids=["all", "one", "two", "one twice"],
)
def test_any_blocks_give_the_metrics_of_their_rows_and_stay_as_they_were(chosen, batches):
    [scores] = score([1], blocks=[0, 1, 2] * 2)
    assert scores.compute(chosen) == metrics_of([ROWS[each] for each in batches])
    assert scores.compute() == metrics_of(ROWS)


def test_a_batch_in_no_block_is_not_scored():
    assert score([1], blocks=[0] * 5 + [None])[0].compute() == metrics_of(ROWS[:5])
    with pytest.raises(DataError, match="no samples"):
        score([1], ROWS[:1], [None])[0].compute()
