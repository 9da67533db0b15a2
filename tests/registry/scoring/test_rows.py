"""Promotions over several nights, of versions that each carry their own processor."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.registry.conftest import export, register, weight_of
from tests.registry.scoring.row_data import LABELS, POINTS
from trainrelay.artifact.processor_runtime import Processor
from trainrelay.errors import UsageError
from trainrelay.registry import launch
from trainrelay.registry.request import RunPromotion, VersionPromotion

pytestmark = pytest.mark.xdist_group("registry")

ABC = ["a", "b", "c"]


def code(name, **args):
    return {"target": name, "args": args}


def processor(name="Classifier", **args):
    named = {} if name.endswith("Regressor") else {"classes": ABC}
    return code(f"row_processors:{name}", **named | args)


def data(name="Rows", processor="$processor", **args):
    return code(f"row_data:{name}", processor=processor, **args)


def accuracy_of(quality):
    return pytest.approx(((POINTS @ weight_of(quality).numpy().T).argmax(1) == LABELS).mean())


@pytest.fixture
def night(registry):
    """Ships a linear model with the given weights. Other settings are given by their keys."""
    folder = registry.project.folder
    for name in ("row_data.py", "row_processors.py"):
        shutil.copy(Path(__file__).with_name(name), folder)

    def ship(weight, bias=None, **settings):
        outputs, inputs = weight.shape
        state = {"weight": weight, "bias": torch.zeros(outputs) if bias is None else bias}
        safetensors.torch.save_file(state, folder / "night.safetensors")
        own = {
            "model": code("row_data:Flat", in_features=inputs, out_features=outputs),
            "objective": {"target": "trainrelay.model_zoo.objectives:Classification"},
            "warm_start.from": "night.safetensors",
            "promote.model": registry.name,
            "processor": processor(),
            "data.train": None,
            "data.val": data(),
        }
        own |= {key.replace("__", "."): value for key, value in settings.items()}
        overrides = [f"{key}={json.dumps(value)}" for key, value in own.items()]
        ship.count += 1
        context = registry.project.train(*overrides, id=f"{registry.name} {ship.count}")
        return launch.promote(RunPromotion(context, register(context, export(context))))

    ship.count = 0
    return ship


def assert_loses_and_then_wins(worse, better, champion_accuracy):
    assert not worse.promoted
    assert "is worse than version 1's" in worse.reason
    assert better.promoted, better.reason
    for each in (worse, better):
        assert each.champion_figures["accuracy"] == champion_accuracy


def test_refitted_scaler_wins_or_loses_on_merit(night):
    mean = torch.tensor([3.0, -3, 0, 0, 0, 0])

    def refitted(quality):
        weight = weight_of(quality)
        return night(weight, weight @ mean, processor=processor(mean=mean.tolist()))

    night(weight_of("fair"))
    assert_loses_and_then_wins(refitted("poor"), refitted("best"), accuracy_of("fair"))


@pytest.mark.slow
def test_raw_rows_are_shown_without_credentials_and_are_not_stored(night, registry):
    night(weight_of("best"))
    outcome = night(weight_of("poor"), data__val=data("Private"))
    assert outcome.comparison["newly_wrong"][0]["fields"].startswith("name: Ann, password: ***")
    stored = str(registry.model.tags(2)) + str(registry.project.run(f"{registry.name} 2").info())
    assert "newly_wrong" in stored and "name: Ann" not in stored


def bag(vocabulary, knows):
    """Weights by which each word that it `knows` gives the class of its first letter."""
    return torch.tensor([[float(w[0] == c and w in knows) for w in vocabulary] for c in ABC])


OLD_WORDS, ALL_WORDS = ["ant", "bee", "cow"], ["ant", "asp", "bat", "bee", "cat", "cow"]


@pytest.mark.slow
def test_grown_vocabulary_wins_or_loses_on_merit(night):
    old, grown = (processor("Words", vocabulary=each) for each in (OLD_WORDS, ALL_WORDS))
    night(bag(OLD_WORDS, OLD_WORDS), processor=old, data__val=data("FirstWords"))
    worse = night(bag(ALL_WORDS, ["asp"]), processor=grown)
    better = night(bag(ALL_WORDS, ALL_WORDS), processor=grown)
    knows = (np.arange(len(LABELS)) % 2 == 0) | (LABELS == 0)
    assert_loses_and_then_wins(worse, better, pytest.approx(knows.mean()))


@pytest.mark.slow
def test_rows_that_the_champion_refuses_are_left_out_for_both(night):
    old = processor("Words", vocabulary=OLD_WORDS, strict=True)
    night(bag(OLD_WORDS, ["bee"]), processor=old, data__val=data("FirstWords"))
    grown = processor("Words", vocabulary=ALL_WORDS)
    outcome = night(bag(ALL_WORDS, OLD_WORDS), processor=grown, data__val=data("Stream"))
    assert outcome.reason.startswith("on inputs that both take, accuracy 1 beats version 1's")
    assert outcome.champion_figures["accuracy"] == pytest.approx((LABELS[::2] != 2).mean())
    assert outcome.figures["accuracy"] < 1
    assert outcome.as_json()["rows"] == 30


@pytest.mark.slow
def test_larger_image_wins_or_loses_on_merit(night):
    def at(size, quality):
        weight = weight_of(quality).repeat_interleave(size // 6, 1).repeat(1, size) / size**2
        return night(weight, processor=processor("Stripes", size=size))

    at(6, "fair")
    assert_loses_and_then_wins(at(12, "poor"), at(12, "best"), accuracy_of("fair"))


def test_added_class_wins_or_loses_on_merit_and_a_lost_one_declines(night, registry):
    two = {"processor": processor(classes=["c", "b"]), "data__val": data(classes="cb")}
    night(weight_of("best")[[2, 1]], **two)
    worse, better = night(weight_of("poor")), night(weight_of("best"))
    assert_loses_and_then_wins(worse, better, pytest.approx((LABELS != 0).mean()))
    figures = better.champion_figures
    assert better.figures["loss"] < figures["loss"] < 17
    assert figures["auroc"] < 0.9
    assert figures["f1"] < 2 / 3
    lost = registry.promote(1).reason
    assert lost == 'callers of version 3 would break: it lacks the class "a"'


def test_added_class_wins_or_loses_on_merit_under_a_monitored_loss(night):
    """Only the processor is told the classes, so they are matched by its argument."""
    shared = {"monitor__metric": "loss", "data__val": data("Unnamed")}
    two = {"processor": processor(classes=["c", "b"]), "data__val": data("Unnamed", classes="cb")}
    night(4 * weight_of("best")[[2, 1]], **shared | two)
    guessing, better = (
        night(weight_of("best") / 100, **shared),
        night(4 * weight_of("best"), **shared),
    )
    assert guessing.reason.startswith("loss 1.09") and "is worse than" in guessing.reason
    assert better.promoted, better.reason
    assert better.champion_figures["accuracy"] == pytest.approx((LABELS != 0).mean())


def regressor(night, scale, slope, kind="Prices", name="Regressor", **settings):
    return night(
        torch.tensor([[slope / scale, 0, 0, 0, 0, 0]]),
        processor=processor(name, scale=scale),
        data__val=data(kind),
        **{"objective": {"target": "trainrelay.model_zoo.objectives:Regression"}} | settings,
    )


def test_regressors_are_compared_in_the_units_of_the_truth(night):
    unit = math.sqrt(np.square(POINTS[:, 0]).mean())
    assert regressor(night, 1, 8).figures["rmse"] == pytest.approx(2 * unit, rel=1e-4)
    worse = regressor(night, 100, 5)  # its error is the smaller one in the model's own units
    assert "is worse than version 1's" in worse.reason
    require, objective = {"loss": {"max": 100}}, {"target": "row_data:OnlyLoss"}
    better = regressor(night, 0.1, 9, objective=objective, promote__require=require)
    assert better.promoted, better.reason
    assert better.reason.startswith("rmse")
    assert better.figures["loss"] == pytest.approx(10 * better.figures["mae"], rel=1e-4)
    assert better.as_json()["gain"] == pytest.approx(unit, rel=1e-4)


@pytest.mark.slow
def test_a_processor_that_drives_the_model_is_compared_like_any_other(night):
    regressor(night, 1, 8)
    better = regressor(night, 0.1, 9, name="DrivingRegressor")
    assert better.promoted, better.reason
    assert better.as_json()["gain"] == pytest.approx(
        math.sqrt(np.square(POINTS[:, 0]).mean()), 1e-4
    )


@pytest.mark.slow
def test_regressors_without_truth_are_compared_only_in_one_scale(night):
    regressor(night, 1, 8, "Scaled")
    outcome = regressor(night, 100, 9, "Scaled")
    assert not outcome.promoted
    assert "do not read the outputs alike" in outcome.reason
    assert "truth(index)" in outcome.reason


@pytest.mark.slow
def test_test_set_decides_and_meets_require(night):
    drifted = {"data__test": data(drifted=True)}
    night(weight_of("best"))
    outcome = night(weight_of("poor"), **drifted, promote__require={"accuracy": {"min": 0.7}})
    assert outcome.promoted, outcome.reason
    assert outcome.champion_figures["accuracy"] < 0.5


def test_change_between_tensors_and_rows_needs_accepting_and_merit(night, registry, monkeypatch):
    def accept(version):
        return launch.promote(VersionPromotion(registry.name, version, accept_new_interface=True))

    night(weight_of("fair"), processor=None, data__val=data(processor=processor()))
    worse, better = night(weight_of("poor")), night(weight_of("best"))
    assert not (worse.promoted or better.promoted)
    assert "it takes tensors, and version 3 takes rows" in better.reason
    assert " 3 --accept-new-interface`" in better.reason
    assert "promote a version that wins with --accept-new-interface" in worse.reason
    assert_loses_and_then_wins(accept(2), accept(3), accuracy_of("fair"))
    assert "it takes rows, and version 1 takes tensors" in registry.promote(1).reason

    monkeypatch.setattr(Processor, "load", lambda _: pytest.fail("a rollback ran a processor"))
    with pytest.raises(UsageError, match=r"rollback .* --accept-new-interface"):
        launch.roll_back(registry.name, "champion")
    assert registry.champion() == 3
    assert launch.roll_back(registry.name, "champion", accept_new_interface=True)["version"] == 1


@pytest.mark.slow
def test_first_version_with_a_processor_that_ties_names_the_command_that_promotes_it(
    night, registry
):
    night(weight_of("best"), processor=None, data__val=data(processor=processor()))
    nightly = night(weight_of("best"))
    accepted = launch.promote(VersionPromotion(registry.name, 2, accept_new_interface=True))
    for each in (nightly, accepted):
        assert not each.promoted
        assert " 2 --force`, since --accept-new-interface does not promote a tie" in each.reason
    assert registry.promote(2, force=True).promoted


@pytest.mark.slow
def test_accepted_interface_does_not_score_a_champion_on_other_tensors(night, registry):
    night(weight_of("best"), processor=None, data__val=data(processor=processor()))
    mean, weight = torch.tensor([3.0, -3, 0, 0, 0, 0]), weight_of("fair")
    night(weight, weight @ mean, processor=processor(mean=mean.tolist()))
    outcome = launch.promote(VersionPromotion(registry.name, 2, accept_new_interface=True))
    assert not outcome.promoted
    assert "the same validation rows now give other inputs" in outcome.reason
