"""What a champion is charged for the classes that it lacks."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from trainrelay.model_zoo.objectives import Classification
from trainrelay.registry.scoring.added_classes import (
    LACKING,
    count_classes,
    match_classes,
    with_base_rates,
)


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("scale", [0.1, 10, 1000])
def test_lacking_class_ranks_last_and_has_a_finite_loss(scale):
    logits = (random(50, 3) - 0.3) * scale
    matched = match_classes(logits, 1, [3, 0, 1], 4, are_logits=True)
    assert torch.equal(matched[:, [3, 0, 1]], logits)
    assert (matched.argmin(1) == 2).all()
    assert (matched[:, 2].sigmoid() < 0.5).all()
    losses = -matched.log_softmax(1)[:, 2]
    assert losses.isfinite().all()
    assert (losses > -math.log(LACKING) - 1e-3).all()


def test_lacking_class_among_probabilities_has_a_small_positive_one():
    matched = match_classes(random(50, 3).softmax(1), 1, [0, 1, 2], 4, are_logits=False)
    assert matched[:, 3].tolist() == pytest.approx([LACKING] * 50)


def shares_of(labels, objective=None):
    data = SimpleNamespace(
        objective=objective or Classification(),
        groups=lambda: labels.split(64),
        batch=lambda rows: (torch.zeros(len(rows), 5), rows),
    )
    return count_classes(data, 3)


def champion(outputs, labels, are_logits=True):
    """It has the first two of three classes."""
    matched = match_classes(outputs, 1, [0, 1], 3, are_logits)
    return with_base_rates(matched, 1, [0, 1], shares_of(labels), are_logits)


@pytest.mark.parametrize("share", [0, 0.002, 0.1, 0.33, 0.6])
def test_under_a_loss_a_challenger_wins_only_by_what_it_knows(share):
    labels = torch.arange(1000) % 2
    knows = 3.0 * F.one_hot(labels, 3)
    labels[: int(share * 1000)] = 2
    outputs = champion(knows[:, :2], labels)
    assert torch.equal(outputs.argmax(1), knows.argmax(1))
    to_beat = F.cross_entropy(outputs, labels)

    guessing = shares_of(labels).shares.log().expand(1000, 3)
    assert to_beat < F.cross_entropy(guessing, labels) <= math.log(3)
    if share:
        knows[:, 2] = torch.where(labels == 2, 5.0, -5.0)
        assert F.cross_entropy(knows, labels) < to_beat
    if share < 0.01:  # so rare a class does not make up for a decline on the others
        assert to_beat < F.cross_entropy(knows * 0.8, labels)


def test_probabilities_and_their_logarithms_are_charged_as_logits_are():
    logits, labels = random(60, 2) * 4 - 2, torch.arange(60) % 5 // 2
    expected = champion(logits, labels).softmax(1)
    assert expected[:, 2].tolist() == pytest.approx([0.2] * 60, abs=1e-5)
    assert torch.allclose(champion(logits.log_softmax(1), labels).exp(), expected)
    assert torch.allclose(champion(logits.softmax(1), labels, are_logits=False), expected)


def test_a_lacking_class_of_many_labels_has_its_own_rate_and_is_never_a_yes():
    logits, labels = random(60, 2) * 20, torch.ones(60, 3)
    assert (champion(logits, labels)[:, 2] < 0).all()
    labels[6:, 2] = 0
    outputs = champion(logits, labels)
    assert torch.equal(outputs[:, :2], logits)
    assert outputs[:, 2].sigmoid().tolist() == pytest.approx([0.1] * 60)


def test_labels_are_counted_by_pixel_and_without_a_method_that_gives_them():
    pixels = torch.tensor([[[0, 2], [2, 255]], [[255, 255], [255, 2]]])
    assert shares_of(pixels).shares.tolist() == [0.25, 0, 0.75]
    assert shares_of(torch.tensor([1, 2]), object()).shares.tolist() == [0, 0.5, 0.5]
    assert shares_of(pixels, object()) is None
