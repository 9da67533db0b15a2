"""Real kills of a registry job's process, just before or after one call to MLflow."""

import os
import pkgutil
import signal

from mlflow import MlflowClient

from trainrelay.process import supervise


def kill_next_job(monkeypatch, when, method):
    call = supervise.call

    def doomed(job, *arguments, **options):
        if job.startswith("trainrelay.registry"):
            monkeypatch.setattr(supervise, "call", call)
            return call("operator:call", _dying, when, method, job, *arguments, **options)
        return call(job, *arguments, **options)

    monkeypatch.setattr(supervise, "call", doomed)


def _dying(when, method, job, *arguments):
    real = getattr(MlflowClient, method)

    def fatal(*args, **kwargs):
        if when == "after":
            real(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(MlflowClient, method, fatal)
    return pkgutil.resolve_name(job)(*arguments)
