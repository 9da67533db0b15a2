"""Wrappers around the jobs of child processes."""

import os
import signal

from mlflow import MlflowClient

from trainrelay.export.formats.onnx import OnnxFormat
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job

RUN_JOB = "trainrelay.runs.context.run_job"


def kill_next_job(monkeypatch, when, method):
    """A real kill of the next job's process, just before or after one call to MLflow."""

    def doomed(job, **options):
        monkeypatch.setattr(RUN_JOB, run_job)
        return run_job(Job(_dying, when, method, job), **options)

    monkeypatch.setattr(RUN_JOB, doomed)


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
