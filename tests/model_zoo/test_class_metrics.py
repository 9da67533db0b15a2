"""Classification's F1, AUROC and confusion matrix."""

import math
from xml.etree import ElementTree

import pytest
import torch
from sklearn.metrics import confusion_matrix, f1_score, roc_auc_score
from torch.nn import functional

from trainrelay.evaluation.scores import Scores
from trainrelay.model_zoo._metrics.class_metrics import MAX_AUROC_CLASSES
from trainrelay.model_zoo._metrics.confusion_matrix import MAX_CLASSES
from trainrelay.model_zoo.objectives import Classification, MeanScore


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def guesses(rows, classes, occurring=None, skill=1.5):
    labels = torch.randint(occurring or classes, (rows,))
    return torch.randn(rows, classes) + skill * functional.one_hot(labels, classes), labels


def scored(logits, labels, objective=None, batch_size=256):
    objective = objective or Classification()
    scores = Scores(objective, objective.metrics(), torch.device("cpu"))
    for outputs, own in zip(logits.split(batch_size), labels.split(batch_size), strict=True):
        scores.add(outputs, (None, own))
    return scores.compute()


def exact_auroc(logits, labels):
    found = []
    for index in labels.unique().tolist():
        rest = logits.double().index_fill(1, torch.tensor(index), -math.inf).logsumexp(1)
        found.append(roc_auc_score(labels == index, logits[:, index] - rest))
    return sum(found) / len(found)


@pytest.mark.parametrize(("classes", "occurring"), [(2, 2), (10, 10), (10, 7), (1000, 40)])
@pytest.mark.parametrize("scale", [0.02, 1, 15], ids=["timid", "plain", "overconfident"])
def test_f1_and_auroc_are_scikit_learns(classes, occurring, scale):
    logits, labels = guesses(1000, classes, occurring)
    found = scored(logits * scale, labels)
    assert found["f1"] == pytest.approx(f1_score(labels, logits.argmax(1), average="macro"))
    assert found["auroc"] == pytest.approx(exact_auroc(logits * scale, labels), abs=1e-3)


def test_auroc_of_a_rare_class_that_is_never_predicted():
    labels = (torch.rand(20_000) < 0.01).long()
    logits = functional.pad((0.3 * torch.randn(20_000) + 0.2 * labels - 4.6)[:, None], (1, 0))
    assert scored(logits, labels)["auroc"] == pytest.approx(exact_auroc(logits, labels), abs=1e-3)


def test_auroc_is_undefined_on_one_class_and_with_too_many():
    found = scored(torch.tensor([[2.0, 0], [1, 0]]), torch.tensor([0, 0]))
    assert math.isnan(found["auroc"])
    assert found["f1"] == 1
    assert math.isnan(scored(*guesses(4, MAX_AUROC_CLASSES + 1))["auroc"])


def test_tokens_count_as_rows_and_ignored_ones_not_at_all():
    logits, labels = guesses(60, 3)
    logits[::7, 2] = -math.inf
    labels[::7] = 0
    padded = functional.pad(labels.view(6, 10), (0, 2), value=-100)
    by_token = functional.pad(logits.view(6, 10, 3).transpose(1, 2), (0, 2))
    assert scored(by_token, padded) == pytest.approx(scored(logits, labels))
    assert math.isnan(scored(by_token[..., 10:], padded[:, 10:])["f1"])


def test_state_does_not_grow_with_the_rows_but_takes_further_outputs():
    objective = Classification()
    metrics, shapes = objective.metrics(), []
    for rows, classes in ((1, 3), (500, 3), (5, 4), (5, 2)):
        logits, labels = guesses(rows, classes)
        objective.score(metrics, logits, (None, labels))
        shapes.append([metrics[name].counts.shape for name in ("f1", "auroc")])
    assert shapes[0] == shapes[1] != shapes[2] == shapes[3]


class OwnF1(Classification):
    def metrics(self):
        return {"f1": MeanScore(), **super().metrics()}

    def score(self, metrics, outputs, batch):
        super().score(metrics, outputs, batch)
        metrics["f1"].update(torch.tensor([0.25]))


def test_subclass_with_a_score_of_its_own_keeps_its_metrics():
    found = scored(*guesses(8, 2), OwnF1())
    assert (list(found), found["f1"]) == (["f1", "accuracy", "loss"], 0.25)
    assert not OwnF1().plots()


def drawn(logits, labels, classes):
    plot = Classification().plots()["confusion_matrix"]
    for outputs, own in zip(logits.split(64), labels.split(64), strict=True):
        plot.update(outputs, (None, own))
    picture = ElementTree.fromstring(plot.svg(classes))
    assert {each.tag.rpartition("}")[2] for each in picture} == {"rect", "text"}
    return [each.text for each in picture if each.text], picture


def test_confusion_matrix_has_the_counts_and_the_names_as_text():
    logits, labels = guesses(200, 3)
    names = ["<script>alert(1)</script>", "a & b\0", "猫"]
    texts, _ = drawn(logits, labels, names)
    expected = confusion_matrix(labels, logits.argmax(1))
    assert texts[1] == f"{expected.trace()} of 200 right"
    rows = zip([names[0], "a & b ", "猫"], expected.tolist(), strict=True)
    assert texts[-12:] == [str(each) for name, counts in rows for each in (name, *counts)]


def test_confusion_matrix_of_many_classes_shows_those_that_are_confused_most():
    logits, labels = guesses(3000, 1000, skill=4)
    labels[:30], logits[:30, 900] = 17, 99
    texts, picture = drawn(logits, labels, [f"class {index}" for index in range(1000)])
    names = {text for text in texts if text.startswith("class ")}
    assert len(names) == MAX_CLASSES
    assert {"class 17", "class 900", "(other)", "30"} <= set(texts)
    assert int(picture.get("width")) <= 1280
