import math

import pytest
import torch
from sklearn.metrics import f1_score, jaccard_score
from torch import nn
from torch.nn import functional

from trainrelay.errors import DataError, RecipeError
from trainrelay.model_zoo.objectives import (
    Classification,
    Mixup,
    MultiLabel,
    Regression,
    Segmentation,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scores(objective, *pairs):
    metrics = objective.metrics()
    for outputs, labels in pairs:
        objective.score(metrics, outputs, (None, labels))
    return {name: float(metric.compute()) for name, metric in metrics.items()}


@pytest.mark.parametrize(
    ("objective", "name", "higher"),
    [
        (Classification(), "accuracy", True),
        (Mixup(), "accuracy", True),
        (Segmentation(2), "miou", True),
        (MultiLabel(), "f1", True),
        (Regression(), "rmse", False),
    ],
)
def test_first_metric_knows_its_direction(objective, name, higher):
    first, metric = next(iter(objective.metrics().items()))
    assert (first, metric.higher_is_better) == (name, higher)


def test_accuracy_weighs_rows_and_skips_ignored_labels():
    one = (torch.tensor([[1.0, 0]]), torch.tensor([1]))
    four = (torch.tensor([[1.0, 0]] * 4), torch.tensor([0, 0, 0, -100]))
    assert scores(Classification(), one, four)["accuracy"] == 0.75


def test_mixup_blends_labels_as_it_blends_inputs():
    seen, layer = [], nn.Linear(4, 4)
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    loss = Mixup(alpha=2).loss(layer, (torch.eye(4), torch.arange(4)))
    # Each input was its own label, one-hot, so the blended input is the blended label.
    assert (seen[0] > 0).sum(1).tolist() == [2, 2, 2, 2]
    torch.testing.assert_close(loss, functional.cross_entropy(layer(seen[0]), seen[0]))


def test_mixup_draws_from_the_global_generator():
    layer, batch = nn.Linear(4, 4), (torch.eye(4), torch.arange(4))
    losses = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        losses.append(Mixup(alpha=2).loss(layer, batch).item())
    assert losses[0] == losses[1] != losses[2]
    assert Mixup(alpha=0).loss(layer, batch) == Classification().loss(layer, batch)


def test_mixup_refuses_token_ids():
    with pytest.raises(DataError, match="floating-point"):
        Mixup().loss(nn.Identity(), {"input_ids": torch.eye(2).long(), "labels": torch.arange(2)})


def test_miou_is_over_the_whole_set_without_absent_classes():
    logits, labels = torch.randn(6, 4, 5, 5), torch.randint(3, (6, 5, 5))
    logits[:, 3], labels[:, 0] = -9, 255
    found = scores(Segmentation(4), (logits[:1], labels[:1]), (logits[1:], labels[1:]))
    counted = labels != 255
    expected = jaccard_score(labels[counted], logits.argmax(1)[counted], average="macro")
    assert found["miou"] == pytest.approx(expected)


def test_segmentation_loss_is_over_labelled_pixels_even_if_there_are_none():
    logits, labels = torch.randn(2, 3, 4, 4), torch.randint(3, (2, 4, 4))
    labels[0] = 255
    loss = Segmentation(3).loss
    expected = functional.cross_entropy(logits[1:], labels[1:])
    torch.testing.assert_close(loss(nn.Identity(), (logits, labels)), expected)
    assert loss(nn.Identity(), (logits[:1], labels[:1])) == 0


def test_regression_does_not_broadcast_a_column_against_a_row():
    outputs, labels = torch.tensor([[1.0], [2], [7]]), torch.tensor([1, 3, 4])
    assert Regression().loss(nn.Identity(), (outputs, labels)) == pytest.approx(10 / 3)
    assert Regression("mae").loss(nn.Identity(), (outputs, labels)) == pytest.approx(4 / 3)
    found = scores(Regression(), (outputs[:1], labels[:1]), (outputs[1:], labels[1:]))
    assert found == pytest.approx({"rmse": math.sqrt(10 / 3), "mae": 4 / 3})


@pytest.mark.parametrize("objective", [Regression(), MultiLabel()])
def test_labels_of_another_shape_are_refused(objective):
    with pytest.raises(DataError, match=r"shape \[3, 3\].*shape \[3\]"):
        objective.loss(nn.Identity(), (torch.eye(3), torch.arange(3)))


def test_unknown_regression_loss_is_refused():
    with pytest.raises(RecipeError, match="did you mean huber"):
        Regression("hubber")


def test_multi_label_takes_small_outputs_for_logits():
    logits, labels = torch.rand(8, 3) / 2, torch.randint(2, (8, 3))
    found = scores(MultiLabel(), (logits, labels))
    assert found["f1"] == pytest.approx(f1_score(labels, logits > 0, average="micro"))
    assert found["loss"] == pytest.approx(MultiLabel().loss(nn.Identity(), (logits, labels)))


@pytest.mark.parametrize("shapes", [((4,), (4,)), ((4, 1), (4, 1)), ((4, 1), (4,)), ((4, 3), (4,))])
def test_classification_refuses_a_regression_and_names_the_objective_for_it(shapes):
    outputs, labels = map(torch.rand, shapes)
    objective = Classification()
    for call in (
        lambda: objective.loss(torch.nn.Identity(), (outputs, labels)),
        lambda: objective.score(objective.metrics(), outputs, (outputs, labels)),
    ):
        with pytest.raises(DataError, match=r"labels are float32 \[4.*objectives:Regression}"):
            call()
