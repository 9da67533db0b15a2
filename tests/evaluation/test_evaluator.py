from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import default_collate
from torchmetrics import SpearmanCorrCoef

from trainrelay.data.loading import SeededSamples
from trainrelay.data.validation import ValidationData
from trainrelay.errors import RecipeError
from trainrelay.evaluation.evaluator import Evaluator, InferenceStrategy


def test_a_metric_may_keep_outputs_that_lie_in_the_models_own_buffer():
    class InPlace(torch.nn.Module):
        answer = torch.zeros(2)

        def forward(self, x):
            return self.answer.copy_(x)

    objective = SimpleNamespace(
        inputs=lambda batch: ((batch[0],), {}),
        metrics=lambda: {"ranks": SpearmanCorrCoef()},
        score=lambda metrics, outputs, batch: metrics["ranks"].update(outputs, batch[1]),
    )
    rows = [(torch.tensor(0.1 + 0.8 * label), torch.tensor(1.0 * label)) for label in (0, 0, 1, 1)]
    data = ValidationData(SeededSamples(rows, default_collate, 0, "val"), 2)
    recipe = SimpleNamespace(seed=0, data=SimpleNamespace(val_batch_size=2))
    evaluator = Evaluator(recipe, data, objective, InferenceStrategy(torch.device("cpu")))
    assert evaluator.evaluate(InPlace())["ranks"] > 0.99


def test_several_processes_refuse_a_metric_that_cannot_be_summed_before_they_validate():
    strategy = InferenceStrategy(torch.device("cpu"))
    strategy.comm = SimpleNamespace(world_size=2)
    objective = SimpleNamespace(metrics=lambda: {"mean": object()})
    with pytest.raises(RecipeError, match="metric mean is no torchmetrics"):
        Evaluator(None, None, objective, strategy)
