"""A real schedule, which ticks faster than its runs can finish."""

from datetime import datetime

import pytest

pytestmark = [pytest.mark.unattended, pytest.mark.timeout(600)]

RECIPE = """\
extends: tiny.yaml
name: often
train: {epochs: 1}
promote: {}
schedule: {interval: 2, timezone: Europe/Paris, start: champion}
"""


def test_scheduled_runs_take_turns_start_from_the_champion_and_do_not_pile_up(site):
    def completed():
        return [run for run in site.flow_runs("often") if run["state_type"] == "COMPLETED"]

    def log(run):
        return "\n".join(each["message"] for each in site.of(run["id"], "logs"))

    def at(run, event):
        return datetime.fromisoformat(run[f"{event}_time"])

    site.write("often.yaml", RECIPE)
    site.serve("often.yaml")
    site.eventually(lambda: len(completed()) >= 2)
    first, second, *_ = completed()

    assert first["auto_scheduled"] and at(first, "end") <= at(second, "start")
    assert site.run(first["id"]).run_id != site.run(second["id"]).run_id
    assert "there is no champion to start from yet" in log(first)
    assert "models:/often/1" in site.run(second["id"]).files.get("recipe.yaml").decode()
    missed = [
        run["state_name"]
        for run in site.flow_runs("often")
        if at(second, "expected_start") < at(run, "expected_start") < at(second, "start")
    ]
    assert set(missed) == {"Skipped"}
