"""Compares two sets of outputs through the product's pass, with no file and no store."""

from types import SimpleNamespace

import torch

from trainrelay import tree
from trainrelay.evaluation.comparison.paired_pass import PairedPass
from trainrelay.evaluation.scores import Batch, Predictor
from trainrelay.export.reference_model import Row
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.registry.decision import ScoredVersion, decide


class Given(Predictor):
    def __init__(self, outputs):
        self.outputs = outputs

    def predict(self, batch):
        rows = slice(batch.shared.rows[0].number, batch.shared.rows[-1].number + 1)
        return tree.map_tensors(lambda each: each[rows].clone(), self.outputs)


class Scoring:
    """An objective whose one metric is updated with `feed(outputs, labels)`."""

    def __init__(self, metric, feed=lambda outputs, labels: (outputs, labels)):
        self.metric, self.feed = metric, feed

    def inputs(self, batch):
        return (batch[0],), {}

    def metrics(self):
        return {"score": self.metric}

    def score(self, metrics, outputs, batch):
        metrics["score"].update(*self.feed(outputs, batch[1]))


def batches_of(labels, size, raw=None, collate=lambda x, y: [x, y]):
    for number, start in enumerate(range(0, len(labels), size)):
        own = labels[start : start + size]
        rows = [Row(start + index, None) for index in range(len(own))]
        shared = SimpleNamespace(rows=rows, raw=raw and raw[start : start + size])
        yield Batch(number, collate(torch.zeros(len(own), 3), own), shared)


def decide_on(objective, new, old, batches, monitor="score max", seed=0, classes=None, **promote):
    metric, mode = monitor.split()
    monitor, settings = {"metric": metric, "mode": mode}, PromoteConfig(**promote)
    paired = PairedPass(objective, monitor, settings, seed, classes)
    scores = paired.score([Given(new), Given(old)], batches)
    challenger = ScoredVersion(2, figures=scores[0].compute())
    champion = ScoredVersion(1, figures=scores[1].compute(), comparison=paired.result())
    return decide(challenger, champion, monitor, settings)
