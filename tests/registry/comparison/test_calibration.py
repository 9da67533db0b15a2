"""How often promotion on evidence is wrong, in seeded simulations of 1,000 trials."""

import pytest
import torch
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAUROC

from tests.registry.comparison.pairs import Scoring, batches_of, decide_on
from tests.registry.comparison.simulation import (
    MODES,
    Scenario,
    draw,
    share_declined_by_slices,
    share_promoted,
    simulate,
)
from trainrelay.recipe.sections.promote import PromoteConfig


@pytest.mark.parametrize("group_by", [None, "customer"])
@pytest.mark.parametrize("metric", MODES)
def test_an_equal_model_is_promoted_in_one_trial_of_twenty(metric, group_by):
    scenario = Scenario(metric, grouped=bool(group_by))
    assert 0.02 <= share_promoted(scenario, confidence=0.95, group_by=group_by) <= 0.06


@pytest.mark.parametrize("metric", MODES)
def test_the_simulated_groups_mislead_a_comparison_that_ignores_them(metric):
    assert share_promoted(Scenario(metric, grouped=True), 200, confidence=0.95) > 0.1


def test_two_bare_figures_promote_an_equal_model_nearly_half_of_the_time():
    assert share_promoted(Scenario("accuracy"), 200) > 0.35


def test_rows_that_are_sorted_by_class_do_not_narrow_the_interval():
    assert share_promoted(Scenario("accuracy", lopsided=True), confidence=0.95) <= 0.06


def test_a_gain_of_two_points_is_found():
    assert share_promoted(Scenario("accuracy", gain=0.02), confidence=0.95) >= 0.95


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("accuracy", classes=10),
        Scenario("accuracy", classes=50, disagreement=0.3),
        Scenario("loss", classes=50),
    ],
    ids=["10 classes", "50 classes", "50 classes of a loss"],
)
def test_slices_of_equal_models_seldom_decline(scenario):
    assert share_declined_by_slices(scenario) <= 0.06


def test_one_broken_class_of_fifty_declines():
    assert share_declined_by_slices(Scenario("accuracy", classes=50, broken=0.7), 100) >= 0.85


@pytest.mark.parametrize(
    ("scenario", "promote"),
    [
        (Scenario("accuracy", classes=5, broken=0.2), {"slices": "class"}),
        (Scenario("loss", grouped=True), {"group_by": "customer"}),
        (Scenario("auroc"), {}),
    ],
    ids=list(MODES),
)
def test_the_real_pass_decides_as_the_simulation_does(scenario, promote):
    trial, promote = draw(scenario, 3), promote | {"confidence": 0.95}
    objective = Scoring(MeanMetric(), lambda outputs, _: (outputs,))
    if scenario.metric == "auroc":
        objective = Scoring(BinaryAUROC(), lambda outputs, labels: (outputs.sigmoid(), labels))
    raw = [{"customer": each} for each in trial.customers]
    batches = batches_of(torch.tensor(trial.labels), 128, raw)
    outputs, monitor = map(torch.tensor, (trial.new, trial.old)), f"score {MODES[scenario.metric]}"
    real = decide_on(objective, *outputs, batches, monitor, seed=3, **promote).details
    simulated = simulate(scenario, 3, PromoteConfig(**promote)).details
    assert real["gain_interval"] == pytest.approx(simulated["gain_interval"], abs=2e-6)
    slices = zip(real.get("slices", ()), simulated.get("slices", ()), strict=True)
    assert all(one == pytest.approx(other, abs=1e-6) for one, other in slices)
