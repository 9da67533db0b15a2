"""One process on this machine: the supervised child itself."""

from typing import TypeVar

from trainrelay.process.job import Job, Resources

R = TypeVar("R")


def launch(job: Job[R], resources: Resources) -> R:
    return job.run()
