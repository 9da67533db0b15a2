import sys

import pytest

from tests.process import jobs
from trainrelay.process import events
from trainrelay.process.job import Job, LazyJobs, Resources
from trainrelay.process.launch import run_job


@pytest.mark.parametrize("resources", [None, Resources("torchrun", 2)], ids=str)
def test_any_job_runs_under_a_launcher_and_rank_zero_speaks_for_it(resources):
    seen = []
    job = Job(jobs.report_rank)
    result = run_job(job, what="the job", resources=resources, on_event=seen.append)
    assert result == (0, resources.processes if resources else 1)
    assert seen == [events.CheckpointSaved(0)]


def test_a_lazy_job_is_imported_only_by_its_child(tmp_path, monkeypatch):
    (tmp_path / "lazy_package").mkdir()
    (tmp_path / "lazy_package/jobs.py").write_text("def add(a, b): return a + b")
    monkeypatch.syspath_prepend(tmp_path)
    job = Job(LazyJobs("lazy_package.launch").add, 1, b=2)
    assert run_job(job, what="the job") == 3
    assert "lazy_package.jobs" not in sys.modules
