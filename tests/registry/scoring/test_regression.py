"""Which metrics a regressor is compared by."""

import pytest
import torch
from torchmetrics import MeanAbsolutePercentageError

from trainrelay.evaluation.scores import Scores
from trainrelay.registry.scoring.regression import ValueObjective


def test_monitored_metric_of_torchmetrics_is_computed_on_the_values():
    own, monitor = {"off": MeanAbsolutePercentageError(), "r2": None}, {"metric": "off"}
    objective = ValueObjective(own, monitor, truth=float)
    scores = Scores(objective, objective.metrics(), torch.device("cpu"))
    scores.add(*torch.tensor([[110, 190], [100, 200]], dtype=torch.float64))
    assert objective.monitor == monitor
    assert scores.compute() == pytest.approx({"rmse": 10, "mae": 10, "r2": 0.96, "off": 0.075})


def test_small_errors_of_large_values_are_not_rounded_away():
    objective = ValueObjective({}, {"metric": "rmse", "mode": "min"}, truth=float)
    scores = Scores(objective, objective.metrics(), torch.device("cpu"))
    scores.add(*torch.tensor([[1e9 + 1], [1e9]], dtype=torch.float64))
    assert scores.compute() == {"rmse": 1, "mae": 1}
