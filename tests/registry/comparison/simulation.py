"""Simulated promotions, whose true gain is known.

The blocks, the statistics and the decision are the product's. NumPy computes the metrics, since
torchmetrics would take ten times as long; test_calibration.py checks that both decide alike.

To print the table of docs/promotion.md: python -m tests.registry.comparison.simulation TRIALS
"""

import sys
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from trainrelay.evaluation.comparison.jackknife import BLOCKS, BlockDealer, compare
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.registry.decision import ScoredVersion, decide

ROWS, GROUP_SIZE = 2000, 20
MODES = {"accuracy": "max", "loss": "min", "auroc": "max"}


@dataclass(frozen=True)
class Scenario:
    metric: str
    gain: float = 0
    """For accuracy, the true gain."""
    disagreement: float = 0.04
    grouped: bool = False
    """Each customer's rows favour one of the models, and lie scattered among the others."""
    classes: int = 2
    broken: float = 0
    """For accuracy: the share of class 0's rows that only the challenger gets wrong."""
    lopsided: bool = False
    """For accuracy: the rows are sorted by class, and each model is the better one on one class."""


@dataclass
class Trial:
    labels: np.ndarray
    customers: np.ndarray
    new: np.ndarray
    old: np.ndarray
    """For each row: whether the model is right, its loss, or its score for the class 1."""


def draw(scenario, seed):
    random = np.random.default_rng([seed, 17])
    labels = random.integers(scenario.classes, size=ROWS)
    customers = random.integers(ROWS // GROUP_SIZE, size=ROWS)

    def noise():
        own, shared = random.normal(size=ROWS), random.normal(size=ROWS // GROUP_SIZE)[customers]
        return (own + shared) / 2**0.5 if scenario.grouped else own

    if scenario.metric == "accuracy":
        differ, right = random.random(ROWS) < scenario.disagreement, random.random(ROWS) < 0.9
        chance = 0.5 + scenario.gain / scenario.disagreement / 2
        if scenario.lopsided:
            labels.sort()
            chance = np.where(labels == 0, 0.95, 0.05)
        wins = random.random(ROWS) < chance
        if scenario.grouped:
            differ, wins = noise() < ndtri(scenario.disagreement), noise() < ndtri(chance)
        new, old = np.where(differ, wins, right), np.where(differ, ~wins, right)
        new &= (labels != 0) | (random.random(ROWS) >= scenario.broken)
        return Trial(labels, customers, new.astype(float), old.astype(float))
    difficulty = noise()
    margins = [1.5 + difficulty + 0.5 * noise() for _ in range(2)]
    if scenario.metric == "loss":
        return Trial(labels, customers, *(np.logaddexp(0, -2 * each) for each in margins))
    return Trial(labels, customers, *((2 * labels - 1) * each for each in margins))


class MeanRows:
    def __init__(self, trial, blocks, rows=slice(None)):
        blocks = blocks[rows]
        weights = None, trial.new[rows], trial.old[rows]
        self.sums = np.stack([np.bincount(blocks, each, BLOCKS) for each in weights], 1)
        self.sizes = {block: int(n) for block, n in enumerate(self.sums[:, 0].tolist()) if n}

    def figures(self, blocks):
        count, new, old = self.sums[blocks].sum(0).tolist()
        return new / count, old / count


class AurocRows(MeanRows):
    def __init__(self, trial, blocks):
        super().__init__(trial, blocks)
        positive, negative = (np.eye(BLOCKS)[blocks] * (trial.labels == n)[:, None] for n in (1, 0))
        orders = trial.new.argsort(), trial.old.argsort()
        # For each two blocks: how many pairs of a positive and a negative row are in order.
        self.ordered = [positive[order].T @ negative[order].cumsum(0) for order in orders]
        self.pairs = np.outer(positive.sum(0), negative.sum(0))

    def figures(self, blocks):
        chosen = np.bincount(blocks, minlength=BLOCKS)
        new, old, pairs = (chosen @ each @ chosen for each in (*self.ordered, self.pairs))
        return float(new / pairs), float(old / pairs)


def simulate(scenario, seed, settings):
    trial, mode = draw(scenario, seed), MODES[scenario.metric]
    groups = list(map(str, trial.customers.tolist())) if settings.group_by else None
    blocks = BlockDealer(seed).deal(ROWS, groups)
    whole = (AurocRows if scenario.metric == "auroc" else MeanRows)(trial, blocks)
    slices = {
        ("class", str(label)): MeanRows(trial, blocks, trial.labels == label)
        for label in range(scenario.classes if settings.slices else 0)
    }
    new, old = ({"score": each} for each in whole.figures(list(whole.sizes)))
    champion = ScoredVersion(1, figures=old, comparison=compare(whole, slices, mode, settings))
    monitor = {"metric": "score", "mode": mode}
    return decide(ScoredVersion(2, figures=new), champion, monitor, settings)


def share_promoted(scenario, trials=1000, **promote):
    settings = PromoteConfig(**promote)
    return sum(simulate(scenario, seed, settings).promoted for seed in range(trials)) / trials


def share_declined_by_slices(scenario, trials=1000):
    """The other rules accept anything here."""
    floor = {"score": {"min" if MODES[scenario.metric] == "max" else "max": 0.5}}
    return 1 - share_promoted(scenario, trials, slices="class", min_gain=-1, require=floor)


def print_table(trials):
    sure, accuracy = {"confidence": 0.95}, Scenario("accuracy")
    cases = [(Scenario(metric), {}) for metric in MODES]
    for metric in MODES:
        grouped = Scenario(metric, grouped=True)
        cases += [(Scenario(metric), sure), (grouped, sure)]
        cases += [(grouped, sure | {"group_by": "customer"})]
    cases += [(replace(accuracy, lopsided=True), sure)]
    for gain in (-0.003, 0.01, 0.02):
        cases += [(replace(accuracy, gain=gain), promote) for promote in ({}, sure)]
    for scenario, promote in cases:
        print(scenario, promote, "promoted", share_promoted(scenario, trials, **promote))
    many = replace(accuracy, classes=50)
    sliced = [replace(accuracy, classes=10), many, replace(many, disagreement=0.3)]
    for scenario in [*sliced, Scenario("loss", classes=50), replace(many, broken=0.5)]:
        print(scenario, "declined by slices", share_declined_by_slices(scenario, trials))


if __name__ == "__main__":
    print_table(int(sys.argv[1]))
