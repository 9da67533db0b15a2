"""Wrappers around the jobs of child processes."""

import os
import signal

from mlflow import MlflowClient

from trainrelay.export.formats.onnx import OnnxFormat
from trainrelay.process.job import Job
from trainrelay.registry import launch


def kill_next_job(monkeypatch, when, method):
    """A real kill of a registry job's process, just before or after one call to MLflow."""
    run_job = launch.run_job

    def doomed(job, **options):
        monkeypatch.setattr(launch, "run_job", run_job)
        return run_job(Job(_dying, when, method, job), **options)

    monkeypatch.setattr(launch, "run_job", doomed)


def traced(job):
    OnnxFormat.exporters = [each for each in OnnxFormat.exporters if each.traces]
    return job.run()


def _dying(when, method, job):
    real = getattr(MlflowClient, method)

    def fatal(*args, **kwargs):
        if when == "after":
            real(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(MlflowClient, method, fatal)
    return job.run()
