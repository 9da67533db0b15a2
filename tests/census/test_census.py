"""A few models of `make census`, each through the whole of `check`."""

from pathlib import Path

import pytest

from benchmarks.census import census


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rewrites"),
    [("packed BiLSTM", ["packed_sequences"]), ("rare events at 2e-5", ["sigmoid"]), ("DeepFM", [])],
)
def test_a_model_of_the_census_passes(name, rewrites):
    outcome = census.check(name)
    assert outcome.problem is None
    assert outcome.rewrites == rewrites
    assert census.table_row(name, outcome).startswith(f"| {name} | ")


def test_the_manual_has_a_row_for_every_model():
    manual = (Path(__file__).parents[2] / "docs" / "census.md").read_text()
    assert [name for name in census.MODELS if f"\n| {name} | " not in manual] == []
