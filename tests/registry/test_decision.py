import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from trainrelay.evaluation.comparison.result import Comparison
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.registry.decision import ScoredVersion, decide
from trainrelay.registry.interface import breaking_changes


def contract(inputs=("batch", 6), outputs=("batch", 3), name="x", dtype="float32", **rest):
    signature = {
        "inputs": [{"name": name, "dtype": dtype, "shape": list(inputs)}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": list(outputs)}],
    }
    described = {"classes": ["a", "b", "c"], "preprocessing": {"mean": [0.5, 0.5]}}
    return {"signature": signature, **described, **rest}


def scored(version, score, metadata=None, **figures):
    figures = {"score": score, "latency_ms": 2.0, "size_mb": 10.0, **figures}
    return ScoredVersion(version, metadata or contract(), figures)


def decided(challenger, champion, mode="max", **promote):
    return decide(challenger, champion, {"metric": "score", "mode": mode}, PromoteConfig(**promote))


@pytest.mark.parametrize(
    ("new", "old", "mode", "min_gain", "promoted", "reason"),
    [
        (0.98, 0.97, "max", 0, True, "score 0.98 beats version 1's 0.97"),
        (0.97, 0.98, "max", 0, False, "score 0.97 is worse than version 1's 0.98"),
        (0.97, 0.98, "min", 0, True, "beats"),
        (0.98, 0.97, "min", 0, False, "is worse"),
        (-1.0, -2.0, "max", 0.5, True, "beats"),
        (0.9, 0.9, "max", 0, False, "score 0.9 ties with version 1's 0.9"),
        (0.0, 0.0, "min", 0, False, "ties"),
        (0.1 + 0.2, 0.3, "max", 0, False, "score 0.3 ties with version 1's 0.3"),
        (0.98, 0.97, "max", 0.01, True, "beats"),
        (float(np.float32(0.96)), float(np.float32(0.95)), "max", 0.01, True, "beats"),
        (0.979, 0.97, "max", 0.01, False, "by less than min_gain 0.01"),
        (0.900002, 0.900001, "max", 0, True, "score 0.900002 beats version 1's 0.900001"),
        (1e-12, 2e-12, "min", 0, True, "beats"),
        (None, 0.5, "max", 0, False, "its score is not a finite number"),
        (0.5, None, "max", 0, False, "version 1 cannot be scored: its score is not a finite"),
    ],
)
def test_challenger_must_beat_the_champion(new, old, mode, min_gain, promoted, reason):
    decision = decided(scored(2, new), scored(1, old), mode, min_gain=min_gain)
    assert decision.promoted is promoted
    assert reason in decision.reason


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.floats(-1e9, 1e9), st.floats(-1e9, 1e9), st.sampled_from(["min", "max"]), st.floats(0, 1))
def test_two_versions_never_replace_each_other(one, other, mode, min_gain):
    pair = scored(1, one), scored(2, other)
    wins = [decided(a, b, mode, min_gain=min_gain).promoted for a, b in (pair, pair[::-1])]
    assert not all(wins)
    assert not wins[0] or (one > other) == (mode == "max")


@pytest.mark.parametrize("champion", [None, scored(1, 0.1)])
@pytest.mark.parametrize(
    ("require", "unmet"),
    [
        ({"score": {"min": 0.9, "max": 0.9}, "size_mb": {"max": 10}}, None),
        ({"score": {"min": 0.95}}, "score 0.9 is below the required 0.95"),
        ({"latency_ms": {"max": 1}}, "latency_ms 2 is above the allowed 1"),
        ({"size_mb": {"max": 0}}, "size_mb 10 is above the allowed 0"),
        ({"loss": {"max": 1}}, "loss is required, but has no finite value"),
        (
            {"score": {"min": 1}, "size_mb": {"max": 5}},
            "score 0.9 is below the required 1; size_mb 10 is above the allowed 5",
        ),
    ],
)
def test_requirements_hold_with_or_without_a_champion(champion, require, unmet):
    challenger = scored(2, float(np.float32(0.9)), loss=None)
    decision = decided(challenger, champion, require=require)
    assert decision.promoted is (unmet is None)
    assert unmet in (None, decision.reason)


def test_champion_need_not_meet_the_requirements_to_stay():
    champion = scored(1, 0.9, size_mb=99)
    assert not decided(scored(2, 0.8), champion, require={"size_mb": {"max": 20}}).promoted


@pytest.mark.parametrize(
    ("new", "change"),
    [
        (contract(inputs=("batch", 7)), "inputs changed from x float32[batch, 6] to x float32[b"),
        (contract(inputs=(1, 6)), "inputs changed"),
        (contract(inputs=("batch", 6, 1)), "inputs changed"),
        (contract(name="image"), "inputs changed"),
        (contract(dtype="uint8"), "inputs changed"),
        (contract(outputs=("batch", 4)), "outputs changed"),
        (contract(classes=["a", "c", "b"]), 'classes[1] changed from "b" to "c"'),
        (contract(classes=["a", "b"]), "classes changed from 3 entries to 2"),
        (contract(classes=None), 'classes changed from ["a", "b", "c"] to null'),
        (contract(preprocessing={"mean": [0.5, 0.4]}), "preprocessing.mean[1] changed from 0.5 to"),
    ],
)
def test_changed_contract_declines_a_better_version(new, change):
    decision = decided(scored(2, 0.9, new), scored(1, 0.1))
    assert not decision.promoted
    assert decision.reason.startswith("callers of version 1 would break")
    assert change in decision.reason


def test_names_of_axes_and_outputs_that_were_seen_to_vary_are_no_change():
    assert breaking_changes(contract(("n", 6), ("batch", "found")), contract()) == []


@pytest.mark.parametrize(
    ("narrow", "wide"), [(("batch", 32), ("batch", "length")), ((1, 32), ("batch", 32))]
)
def test_wider_input_is_compatible_and_a_narrower_one_is_not(narrow, wide):
    assert breaking_changes(contract(wide), contract(narrow)) == []
    assert "inputs changed" in breaking_changes(contract(narrow), contract(wide))[0]


def test_details_stay_small_and_keep_the_deciding_figures():
    many = {f"class_{number}": 0.5 for number in range(1000)}
    challenger = ScoredVersion(2, contract(), many | {"score": 0.9, "size_mb": 1.0})
    details = decided(challenger, scored(1, 0.5), require={"class_500": {"min": 0}}).details
    assert {"score", "size_mb", "class_500"} <= details["figures"].keys()
    assert len(json.dumps(details)) < 2000


FLOOR = {"require": {"score": {"min": 0.5}}}


@pytest.mark.parametrize(
    ("new", "margin", "promote", "promoted", "reason"),
    [
        (0.92, 0.01, {"confidence": 0.95}, True, "the gain is at least 0.01 with 95% confidence"),
        (0.92, 0.03, {"confidence": 0.975}, False, "not shown with 97.5% confidence"),
        (0.92, 0.03, {}, True, "beats"),
        (0.92, 0.01, {"confidence": 0.95, "min_gain": 0.015}, False, "may be as low as 0.01"),
        (0.92, None, {"confidence": 0.95}, False, "confidence cannot be shown: why"),
        (0.9, 0, {"confidence": 0.95}, False, "ties"),
        (0.9, 0, {"min_gain": -0.01, **FLOOR}, True, "ties with version 1's 0.9, which min_gain"),
        (0.89, 0, {"min_gain": -0.01, **FLOOR}, True, "is worse than"),
        (0.88, 0, {"min_gain": -0.01, **FLOOR}, False, "more than is allowed by min_gain -0.01"),
        (0.9, 0.005, {"min_gain": -0.01, "confidence": 0.95, **FLOOR}, True, "at least -0.005"),
        (0.9, 0.02, {"min_gain": -0.01, "confidence": 0.95, **FLOOR}, False, "as low as -0.02"),
        (0.4, 0, {"min_gain": -1, **FLOOR}, False, "below the required 0.5"),
        (0.9, 0, {"min_gain": -1, "require": {"score": {"max": 1}}}, False, "{score: {min: ...}}"),
    ],
)
def test_the_interval_must_clear_min_gain(new, margin, promote, promoted, reason):
    champion = scored(1, 0.9)
    champion.comparison = Comparison(100, margin=margin, problem="why")
    decision = decided(scored(2, new), champion, **promote)
    assert decision.promoted is promoted
    assert reason in decision.reason
    assert (decision.details["gain"], decision.details["rows"]) == (pytest.approx(new - 0.9), 100)


@pytest.mark.parametrize(
    "promote",
    [
        {"min_gain": -0.1},
        {"min_gain": -0.1, "require": {"size_mb": {"max": 1}}},
        {"confidence": 95},
        {"confidence": 1},
        {"confidence": True},
        {"slices": {"by": []}},
    ],
)
def test_settings_that_cannot_be_meant_are_refused(promote):
    with pytest.raises(ValidationError):
        PromoteConfig(**promote)
