"""How the flow's process runs a job."""

import logging
from collections.abc import Callable
from typing import Any

from trainrelay.process.events import Event
from trainrelay.process.job import Job, R, Resources
from trainrelay.process.launchers import ray_train, torchrun
from trainrelay.process.launchers.slurm import launcher as slurm
from trainrelay.process.supervise import Supervisor

Launcher = Callable[[Job[Any], Resources], Any]
"""It runs in the supervised child, starts the job's processes, and returns rank 0's result.

It passes their messages up and SIGTERM down, and never retries. The flow's process imports its
module too, so it imports its library inside its functions.
"""


LAUNCHERS: dict[str, Launcher] = {
    "torchrun": torchrun.launch,
    "ray": ray_train.launch,
    "slurm": slurm.launch,
}


def run_job(
    job: Job[R],
    *,
    what: str,
    resources: Resources | None = None,
    hang_timeout: float | None = None,
    output_level: int = logging.INFO,
    on_event: Callable[[Event], None] | None = None,
) -> R:
    """Run `job` in one child, or on `resources`. `Supervisor` explains the other options."""
    launch: Job[R] = Job(LAUNCHERS[resources.launcher], job, resources) if resources else job
    return Supervisor(what, hang_timeout, output_level, on_event).run(launch, preload=job.module)
