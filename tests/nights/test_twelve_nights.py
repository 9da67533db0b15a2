"""`make nights`, cut down to the first nights, which have every kind of event."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.nights import checks
from benchmarks.nights.plan import KINDS, plan
from trainrelay.recipe.sections.retention import RetentionConfig
from trainrelay.runs.report import empty_report


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_check_holds_for_twelve_nights(tmp_path):
    output = tmp_path / "nights.json"
    command = [sys.executable, "-m", "benchmarks.nights", "--nights", "12", "--replays", "0"]
    command += ["--output", output]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    summary = json.loads(output.read_text())["summary"]
    assert summary["events"].keys() == KINDS and summary["requests"] > 12
    assert summary["outcomes"].keys() == {"promoted", "declined", "skipped", "failed"}
    assert summary["messages"] == 12 - summary["outcomes"]["skipped"]


@pytest.mark.parametrize("nights", [12, 13, 100, 365])
def test_plan_repeats_and_leaves_the_timed_nights_alone(nights):
    year = plan(nights, seed=1)
    assert year == plan(nights, seed=1)
    assert [each.number for each in year] == list(range(1, nights + 1))
    assert (year[9].kind, year[-1].kind) == ("plain", "plain")


def test_checks_notice_what_they_are_for():
    failed = empty_report() | {"status": "failed", "error": {"message": "No rows."}}
    told = {"title": "nightly failed", "message": "No rows.\n\nMLflow: http://127.0.0.1:5000"}
    assert not list(checks.check_messages(failed, [told]))
    for messages in ([], [told, told], [told | {"message": "No rows."}]):
        assert list(checks.check_messages(failed, messages))
    assert list(checks.check_outcome(plan(12, 0)[0], failed, is_unchanged=False))
    assert list(checks.check_champion(0.9, 0.89)) and not list(checks.check_champion(0.9, 0.9))
    first, retention = checks.StoreSize(1, 1, 100, 100), RetentionConfig(runs=3, versions=2)
    assert not list(checks.check_store(first, first, retention, 300, 0))
    unpruned = checks.StoreSize(300, 300, 30_000, 10**9)
    assert len(list(checks.check_store(unpruned, first, retention, 300, 0))) == 4
