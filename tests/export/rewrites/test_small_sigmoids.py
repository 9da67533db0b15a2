"""A sigmoid near zero ships in a form that is accurate there, so the gate excuses nothing more."""

import pytest
import torch

from tests.export.gate.test_gate import alter_outputs

QUICK = {"only": "trace", "objective": "Unscored"}


@pytest.mark.parametrize("logit", [-10.8, -15, -18, -40])
def test_a_sigmoid_near_zero_ships_and_is_right_to_the_usual_tolerance(ship, logit):
    shipped = ship(("Rare", {"logit": logit}), **QUICK)
    assert "rewrite sigmoid" in shipped.text and "differ as much" not in shipped.text
    shipped.assert_right()
    shipped.assert_right_on(torch.randn(64, 6, generator=torch.Generator().manual_seed(0)) * 1e4)


@pytest.mark.parametrize(("logit", "weight"), [(-10.8, 1), (-10.8, 1e-3), (-18, 0.01), (-7, 3e-4)])
def test_a_wrong_operation_before_a_small_sigmoid_is_refused(ship, logit, weight):
    assert not ship(("RareWithWrongPool", {"logit": logit, "weight": weight}), **QUICK).passed


@pytest.mark.parametrize(
    "change",
    [
        lambda out: out * 1.002,
        lambda out: out + 4e-8,
        lambda out: out.flip(0),
        lambda out: torch.full_like(out, 2e-5),
        torch.zeros_like,
    ],
)
def test_a_file_that_is_off_by_little_at_2e_5_is_refused(ship, monkeypatch, change):
    alter_outputs(monkeypatch, lambda outputs: [change(outputs[0])])
    assert not ship("Rare", **QUICK).passed
