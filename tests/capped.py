"""Runs jobs in a child with little memory and time, to show that a limit acts before harm."""

import importlib
import resource
import time

import psutil

from trainrelay.process.job import Job
from trainrelay.process.launch import run_job

MEMORY, SECONDS = 300 << 20, 5


def outcomes_under_caps(jobs, imports=()):
    """Each job's result, or its error as text, by name. Importing `imports` is not capped."""
    imports = {*imports, *(job.module for job in jobs.values())}
    return run_job(Job(run_each, jobs, imports), what="the capped process")


def run_each(jobs, imports):
    for module in imports:
        importlib.import_module(module)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY, -1))
    outcomes = {}
    for name, job in jobs.items():
        print("trying", name, flush=True)
        # Processor time, which a busy machine does not stretch. Past it, the system kills us.
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SECONDS, -1))
        try:
            outcomes[name] = job.run()
        except Exception as error:
            outcomes[name] = f"{type(error).__name__}: {error}"[:2000]
    return outcomes
