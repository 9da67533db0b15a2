"""The interval, the slices and the newly wrong rows, from real metrics and real batches."""

import gc
import json
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torchmetrics import MeanMetric, MetricCollection, PearsonCorrCoef, R2Score, SpearmanCorrCoef
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy
from torchmetrics.retrieval import RetrievalMRR

from tests.registry.comparison.pairs import Scoring, batches_of, decide_on
from trainrelay.evaluation.comparison import paired_pass
from trainrelay.evaluation.comparison.jackknife import BLOCKS, BlockDealer
from trainrelay.model_zoo.objectives import Classification, Regression

ROWS, CLASSES = 600, ["cat", "dog", "fox"]
LABELS = torch.arange(ROWS) // (ROWS // 3)
"""Sorted by class."""
FLOOR = {"min_gain": -0.5, "require": {"accuracy": {"min": 0}}}


def random(seed, *shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def answers(wrong, labels=LABELS):
    """Logits that are right but for the rows in `wrong`."""
    guesses = labels.clone()
    guesses[wrong] = (guesses[wrong] + 1) % 3
    return torch.eye(3)[guesses]


OLD = answers(random(0, ROWS) < 0.3)
NEW = answers(random(1, ROWS) < 0.1)


def classify(new=NEW, old=OLD, size=64, raw=None, labels=LABELS, monitor="accuracy max", **more):
    batches = batches_of(labels, size, raw)
    return decide_on(Classification(), new, old, batches, monitor, classes=CLASSES, **more)


def margin(decision):
    low, high = decision.details["gain_interval"]
    assert (low + high) / 2 == pytest.approx(decision.details["gain"])
    return (high - low) / 2


def test_the_interval_of_a_mean_is_the_textbook_one_on_average():
    differences = (NEW.argmax(1) == LABELS).double() - (OLD.argmax(1) == LABELS).double()
    decisions = [classify(seed=seed, size=ROWS) for seed in range(12)]
    assert decisions[0].details["gain"] == pytest.approx(float(differences.mean()))
    assert decisions[0].details["rows"] == ROWS
    textbook = 1.729 * float(differences.std()) / math.sqrt(ROWS)
    assert np.mean([*map(margin, decisions)]) == pytest.approx(textbook, rel=0.12)


@pytest.mark.parametrize("size", [1, 2, 3, 299, ROWS])
def test_a_retry_decides_alike_whatever_the_batch_size(size, monkeypatch):
    expected = classify(slices="class").details
    monkeypatch.setattr(paired_pass, "WINDOW_ROWS", 250)
    found = classify(size=size, slices="class").details
    assert all(found[key] == expected[key] for key in ("gain_interval", "slices", "newly_wrong"))


@pytest.mark.filterwarnings("ignore:Metric `Spearman")
@pytest.mark.parametrize("kind", [PearsonCorrCoef, SpearmanCorrCoef, R2Score])
def test_leaving_out_a_block_is_scoring_the_other_rows(kind):
    truth = random(2, ROWS)
    new, old = truth + 0.3 * random(3, ROWS), truth + 0.5 * random(4, ROWS)
    blocks = torch.from_numpy(BlockDealer(0).deal(ROWS))
    kept = [blocks != block for block in range(BLOCKS)]
    gains = [float(kind()(new[k], truth[k]) - kind()(old[k], truth[k])) for k in kept]
    decision = decide_on(Scoring(kind()), new, old, batches_of(truth, 50))
    assert margin(decision) == pytest.approx(1.7291 * math.sqrt(19 * np.var(gains)), rel=2e-3)


@dataclass
class Sample:
    inputs: torch.Tensor
    labels: torch.Tensor
    names: list


@pytest.mark.parametrize(
    ("collate", "labels_of"),
    [
        (lambda x, y: {"x": x, "labels": y, "note": None}, lambda batch: batch["labels"]),
        (lambda x, y: Sample(x, y, ["name"] * len(y)), lambda batch: batch.labels),
        (
            lambda x, y: (list(x), [{"y": n} for n in y]),
            lambda b: torch.stack([t["y"] for t in b[1]]),
        ),
        (lambda x, y: ({"ids": x[:, : 1 + int(y[0])]}, y.numpy()), lambda b: torch.tensor(b[1])),
    ],
    ids=["a mapping", "a dataclass", "lists of rows", "padded to several lengths"],
)
def test_any_kind_of_batch_is_cut_into_rows(collate, labels_of):
    class Objective(Scoring):
        def score(self, metrics, outputs, batch):
            metrics["score"].update(outputs["logits"], labels_of(batch))
            outputs["logits"].zero_()

    objective = Objective(MulticlassAccuracy(3, average="micro"))
    batches = batches_of(LABELS, 32, [{"id": n} for n in range(ROWS)], collate)
    decision = decide_on(objective, {"logits": NEW}, {"logits": OLD}, batches, group_by="id")
    by_id = classify(raw=[{"id": n} for n in range(ROWS)], group_by="id")
    assert margin(decision) == pytest.approx(margin(by_id), rel=1e-4)


def test_a_metric_with_several_values_is_resampled_by_the_monitored_one():
    metrics = MetricCollection({"top": MulticlassAccuracy(3, average="micro")})
    decision = decide_on(Scoring(metrics), NEW, OLD, batches_of(LABELS, 64), "top max")
    assert margin(decision) == pytest.approx(margin(classify()), rel=1e-4)


def mean_of_each_batch():
    return Scoring(MeanMetric(), lambda outputs, y: [(outputs.argmax(1) == y).float().mean()])


def test_a_metric_of_whole_batches_is_resampled_by_batches():
    decision = decide_on(mean_of_each_batch(), NEW, OLD, batches_of(LABELS, 7), confidence=0.95)
    assert decision.promoted
    assert margin(decision) == pytest.approx(margin(classify()), rel=0.6)


class Plain:
    """A metric that is not torchmetrics'."""

    def to(self, device):
        return self

    def reset(self):
        self.right = []

    def update(self, outputs, labels):
        self.right += (outputs.argmax(1) == labels).tolist()

    def compute(self):
        return np.mean(self.right)


class Forgetful(MeanMetric):
    """It keeps a count outside its state."""

    def reset(self):
        super().reset()
        self.seen = 0

    def update(self, outputs, labels):
        super().update((outputs.argmax(1) == labels).float())
        self.seen += len(labels)

    def compute(self):
        return self.mean_value / self.seen


@pytest.mark.parametrize(
    ("objective", "size", "why"),
    [
        (Scoring(Plain()), 64, "score is no torchmetrics.Metric"),
        (Scoring(Forgetful()), 64, "another value when it is added up over blocks"),
        (mean_of_each_batch(), 300, "too few rows or batches"),
    ],
    ids=["no state", "hidden state", "two batches"],
)
def test_no_interval_declines_only_under_confidence(objective, size, why):
    plain = decide_on(objective, NEW, OLD, batches_of(LABELS, size))
    assert plain.promoted and plain.details["gain"] > 0.1 and plain.details["rows"] == ROWS
    assert plain.details["gain_interval"] is None and why in plain.details["no_interval"]
    sure = decide_on(objective, NEW, OLD, batches_of(LABELS, size), confidence=0.95)
    assert not sure.promoted and why in sure.reason


def test_a_costly_interval_is_worked_out_only_on_request():
    def rank(outputs, labels):
        queries = labels[:, None].expand(-1, 3).flatten()
        return outputs.flatten(), torch.arange(3).repeat(len(labels)) == 0, queries

    def decide(**promote):
        batches = batches_of(torch.arange(30), 8)
        return decide_on(Scoring(RetrievalMRR(), rank), NEW[:30], OLD[:30], batches, **promote)

    assert "costly to resample" in decide().details["no_interval"]
    assert margin(decide(confidence=0.9)) > 0


def test_the_zoos_map_is_resampled_by_images():
    from trainrelay.model_zoo.detection import Detection

    class Boxes(Detection):
        """An output is how far the one box of an image is off."""

        def score(self, metrics, outputs, batch):
            truth = {"boxes": torch.tensor([[0.0, 0, 10, 10]]), "labels": torch.tensor([1])}
            found = truth | {"boxes": truth["boxes"] + outputs, "scores": 1 / (1 + outputs)}
            super().score(metrics, [found], ([torch.zeros(3, 16, 16)], [truth]))

    def decide(**promote):
        batches, offsets = batches_of(torch.arange(16), 1), (random(0, 16), 3 * random(1, 16))
        return decide_on(Boxes(masks=False), *offsets, batches, "map max", **promote)

    assert decide().promoted and decide().details["gain_interval"] is None
    sure = decide(confidence=0.9)
    assert sure.promoted and margin(sure) > 0


def test_a_broken_class_declines_a_model_that_is_better_overall():
    new, old = answers(torch.arange(200, 280)), answers(random(0, ROWS) < 0.18)
    assert classify(new, old).promoted
    decision = classify(new, old, slices={"by": "class", "max_drop": 0.1})
    assert not decision.promoted
    assert "to 0.6 where class is dog (200 rows)" in decision.reason
    first, *others = decision.details["slices"]
    assert (first["value"], first["declines"], first["challenger"]) == ("dog", True, 0.6)
    assert [(each["declines"], each["challenger"]) for each in others] == [(False, 1)] * 2
    assert classify(new, old, slices={"max_drop": 0.4}).promoted
    small = classify(new, old, slices={"min_rows": 201})
    assert small.promoted and small.details["slice_counts"]["too_small"] == 3


def test_a_large_drop_on_few_rows_may_be_chance():
    raw = [{"shop": "small" if n < 30 else "large"} for n in range(ROWS)]
    new, old = answers(torch.arange(0, 8)), answers(torch.arange(5, 100)[random(0, 95) < 0.2])
    decision = classify(new, old, raw=raw, slices="shop")
    assert decision.details["slices"][0]["gain"] < -0.05
    assert decision.promoted


def test_a_loss_drops_by_rising():
    decision = classify(answers(LABELS == 2), monitor="loss min", slices="class")
    assert decision.details["slices"][0]["gain"] < 0 and decision.details["slices"][0]["declines"]


def test_values_are_sliced_as_a_reader_sees_them():
    values = [7, 7.0, np.int64(7), torch.tensor(7), "7", None, math.nan, ""]
    raw = [{"shop": values[n % 10]} if n % 10 < 8 else {} for n in range(ROWS)]
    slices = classify(raw=raw, slices="shop").details["slices"]
    assert {each["value"]: each["rows"] for each in slices} == {"7": 300, None: 300}


@pytest.mark.filterwarnings("error")
def test_a_slice_without_a_metric_is_reported_and_never_declines():
    labels = (LABELS > 0).long()
    new, old = (0.5 * labels + 0.5 * random(5, ROWS), 0.2 * labels + 0.8 * random(6, ROWS))
    decision = decide_on(Scoring(BinaryAUROC()), new, old, batches_of(labels, 64), slices="class")
    assert decision.promoted
    assert [(each["value"], each["gain"]) for each in decision.details["slices"]] == [
        ("1", None),
        ("0", None),
    ]
    zoo = classify(monitor="auroc max", slices="class")
    assert zoo.promoted and zoo.details["slice_counts"]["undefined"] == 3


@pytest.mark.parametrize(
    ("raw", "promote", "why"),
    [
        (None, {"slices": "shop"}, "no raw rows to read shop from"),
        ([{"shops": 1}] * ROWS, {"slices": "shop"}, "no raw row has a field shop; did you mean"),
        (None, {"group_by": "shop", "confidence": 0.9}, "no raw rows to read shop from"),
        ([{"shop": 1}] * ROWS, {"group_by": "shop", "confidence": 0.9}, "too few values of shop"),
        ([{"id": n} for n in range(ROWS)], {"slices": "id"}, "id has more than 100 values"),
    ],
)
def test_what_cannot_be_judged_declines_with_the_cause(raw, promote, why, monkeypatch):
    monkeypatch.setattr(paired_pass, "MOST_SLICES", 100)
    decision = classify(raw=raw, **promote)
    assert not decision.promoted and why in decision.reason


def test_slices_need_a_metric_that_can_be_cut_and_a_class_that_is_known():
    cut = decide_on(mean_of_each_batch(), NEW, OLD, batches_of(LABELS, 8), slices="class")
    assert not cut.promoted and "changes when a batch is cut" in cut.reason
    truth = random(0, ROWS)
    batches = batches_of(truth, 64)
    real = decide_on(Regression(), truth + 1, truth + 2, batches, "mae min", slices="class")
    assert not real.promoted and "a row's class is not known" in real.reason


def test_the_most_confident_new_mistakes_are_shown():
    new = answers([5, 6, 210, 220, 230, 440, 450])
    new[[450, 210, 6]] *= torch.tensor([[9.0], [8], [99]])
    raw = [{"text": f"row\n{n}", "photo": b"abc"} for n in range(ROWS)]
    shown = classify(new, answers([6]), raw=raw).details["newly_wrong"]
    assert [each["row"] for each in shown] == [450, 210, 5, 220, 230]
    assert shown[0] == {
        "row": 450,
        "truth": "fox",
        "champion": "fox",
        "challenger": "cat",
        "fields": "text: row 450, photo: 3 bytes",
    }


def test_a_regressor_shows_the_rows_whose_error_grew_most():
    truth = torch.arange(100.0)
    new = truth.clone()
    new[[3, 70]] += torch.tensor([-2.0, 5])
    decision = decide_on(Regression(), new, truth + 1, batches_of(truth, 32), "mae min")
    found = [(each["row"], each["challenger"]) for each in decision.details["newly_wrong"]]
    assert found == [(70, "75"), (3, "1")]


def test_the_decision_stays_small_whatever_the_rows_hold():
    raw = [{"shop": f"{n % 20} {'x' * 5000}\ud800", "text": "y" * 5000} for n in range(ROWS)]
    decision = classify(OLD, NEW, raw=raw, slices={"by": "shop", "min_rows": 1}, **FLOOR)
    assert decision.details["slice_counts"]["judged"] == 20
    assert len(json.dumps(decision.details, ensure_ascii=False).encode()) < 5000


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(paired_pass, "WINDOW_ROWS", 1000)
    labels, held = LABELS.repeat(20), []
    gc.collect()
    gc.freeze()  # What earlier tests have left, and their threads may add to, is not counted.

    def batches():
        raw = [{"customer": n} for n in range(len(labels))]
        for batch in batches_of(labels, 100, raw):
            if batch.number in (29, 119):
                gc.collect()
                objects = gc.get_objects()
                tensors = [each.nbytes for each in objects if type(each) is torch.Tensor]
                entries = sum(len(each) for each in objects if type(each) in (list, dict, set))
                held.append((sum(tensors), entries))
                del objects, tensors
            yield batch

    outputs, promote = (NEW.repeat(20, 1), OLD.repeat(20, 1)), {"group_by": "customer"}
    decision = decide_on(Classification(), *outputs, batches(), "f1 max", slices="class", **promote)
    assert decision.promoted and decision.details["rows"] == 12_000
    # 9,000 rows lie between the two looks.
    assert held[1][0] - held[0][0] < 2000 and held[1][1] - held[0][1] < 2000
