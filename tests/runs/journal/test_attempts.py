"""What is said of attempts that noted nothing. tests/cli/test_show.py has those that do."""

import json
import time

import pytest

from trainrelay.runs.journal.attempts import read_attempts
from trainrelay.runs.journal.duration import counting_time, seconds_taken
from trainrelay.store.base import RunInfo
from trainrelay.store.folder import FolderStore


def released_run(status, resumes, ends, error=None):
    records = {f"claim.{n:04d}": "x" for n in range(1, len(resumes) + 1)}
    for number, step in enumerate(resumes, 1):
        records[f"resume.{number:04d}"] = json.dumps(step and {"attempt": 1, "step": step})
    records |= {f"stage.{n:04d}": json.dumps({"step": s, "best": s}) for n, s in enumerate(ends)}
    tags = {"trainrelay.status": status, "trainrelay.error": json.dumps(error)}
    return RunInfo("id", "name", 100, records, tags, logged_at=130, ended_at=160)


@pytest.mark.parametrize(
    ("status", "resumes", "ends", "expected"),
    [
        ("finished", [None, 20], [20, 50], [(0, "finished"), (1, "finished")]),
        ("finished", [None, 10, 20], [20, 50], [(0, "unknown"), (0, "finished"), (1, "finished")]),
        ("finished", [None, 20], [20], [(0, "unknown"), (0, "finished")]),
        ("failed", [None, 20], [20], [(0, "finished"), (1, "diverged")]),
        ("failed", [None], [20], [(0, "finished")]),
        ("running", [None, 10], [], [(0, "unknown"), (0, None)]),
    ],
)
def test_attempts_of_the_last_release_are_read_from_its_records(status, resumes, ends, expected):
    error = {"kind": "diverged", "message": "nan"} if status == "failed" else None
    notes = read_attempts(released_run(status, resumes, ends, error)).values()

    kinds = [n.ended["kind"] if isinstance(n.ended, dict) else n.ended for n in notes]
    assert list(zip([note.stage for note in notes], kinds, strict=True)) == expected
    assert {(note.started, note.seconds) for note in notes} == {(None, None)}


def test_a_run_of_the_last_release_took_until_it_ended():
    assert seconds_taken(released_run("finished", [None], [20]), is_running=False) == 60


def test_the_time_between_two_processes_does_not_count(tmp_path, monkeypatch):
    run, now = FolderStore(tmp_path).open("name", "id"), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    for _ in range(2):
        with counting_time(run):
            now += 30
            running = seconds_taken(run.info(), is_running=True)
        now += 86400

    assert running == seconds_taken(run.info(), is_running=False) == 60
