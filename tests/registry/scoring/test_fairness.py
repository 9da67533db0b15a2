"""Promotions over nights whose validation data is not built alike."""

import pytest

from trainrelay.registry import launch

pytestmark = pytest.mark.xdist_group("registry")

CENTRED = "{target: 'user_code:Centred', args: {rows: $data.val, mean: $data.mean}}"
OTHER_INPUTS = "callers of version 1 would break: the same validation rows now give other inputs"


def fitted(**args):
    return f"data.prepare={{target: 'user_code:fit', args: {args}}}", f"data.val={CENTRED}"


def sequences(length):
    data = f"{{target: 'user_code:Sequences', args: {{length: {length}}}}}"
    return "model.target=user_code:Pooled", f"data.val={data}", f"data.train={data}"


def test_refitted_mean_declines_and_new_rows_alone_are_compared(registry):
    registry.night("one", "fair", *fitted())
    refitted = registry.night("two", "best", *fitted(mean=0.8, first=90))
    assert refitted.reason == f"{OTHER_INPUTS}, since $data.mean has changed"
    assert registry.promote(2, force=True).reason.startswith("forced")
    assert "other inputs" in registry.promote(1).reason
    launch.roll_back(registry.name, "champion")
    assert "beats version 1's" in registry.night("three", "best", *fitted(first=90)).reason


def test_refitted_value_by_which_the_objective_reads_the_outputs_declines(registry):
    objective = "objective={target: 'user_code:Shifted', args: {shift: $data.mean}}"
    registry.night("one", "fair", fitted()[0], objective)
    reason = registry.night("two", "best", fitted(mean=2.0)[0], objective).reason
    assert reason.endswith("reads the outputs otherwise, since $data.mean has changed")


@pytest.mark.slow
def test_noise_without_a_seed_is_compared_and_hides_no_refitted_mean(registry):
    jittered = f"data.val={CENTRED.replace('Centred', 'Jittered')}"
    registry.night("one", "poor", *fitted(), jittered)
    assert registry.night("two", "best", *fitted(), jittered).promoted
    refitted = registry.night("three", "best", *fitted(mean=0.8), jittered)
    assert refitted.reason.endswith("other inputs, since $data.mean has changed")


@pytest.mark.slow
def test_mean_that_the_data_set_finds_itself_declines(registry, monkeypatch):
    registry.night("one", "fair", *fitted())
    monkeypatch.setenv("OWN_MEAN", "0.5")
    assert registry.night("two", "best", *fitted()).reason.startswith(OTHER_INPUTS)


@pytest.mark.slow
def test_changed_code_declines_although_the_rows_are_new_too(registry):
    objective = "objective={target: 'user_code:KnowsModel', args: {model: $model}}"
    registry.night("one", "fair", *fitted(), objective)
    code = registry.project.folder / "user_code.py"
    original = code.read_text()
    try:
        code.write_text(original.replace("self.points = points\n", "self.points = points * 2\n"))
        outcome = registry.night("two", "best", *fitted(first=90), objective)
    finally:
        code.write_text(original)
    assert outcome.reason == f"{OTHER_INPUTS}, since the code that loads them has changed"


@pytest.mark.slow
def test_wider_axis_is_compared_on_what_the_champion_takes(registry):
    registry.night("one", "fair", *sequences(4))
    wide = "export.dynamic={x: {1: length}}"
    outcome = registry.night("two", "poor", *sequences(4), wide)
    assert "is worse than version 1's" in outcome.reason
    outcome = registry.night("three", "best", *sequences(6), wide)
    assert outcome.reason.startswith("on inputs that both take, accuracy 1 beats version 1's")
    assert registry.champion() == 3
