"""How the flow's process runs a job."""

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from trainrelay.process.events import Event
from trainrelay.process.job import Job, Resources
from trainrelay.process.launchers import local, ray_train, torchrun
from trainrelay.process.supervise import supervise

R = TypeVar("R")


class Launcher(Protocol):
    """Runs in the supervised child. It starts the job's processes and returns rank 0's result.

    It passes their events on, passes SIGTERM to them, and never retries. Its module is imported
    by the flow's process too, so it imports its library inside its functions.
    """

    def __call__(self, job: Job[R], resources: Resources, /) -> R: ...


LAUNCHERS: dict[str, Launcher] = {
    "local": local.launch,
    "torchrun": torchrun.launch,
    "ray": ray_train.launch,
}

ONE_LOCAL_PROCESS = Resources()


def run_job(
    job: Job[R],
    *,
    what: str,
    resources: Resources = ONE_LOCAL_PROCESS,
    hang_timeout: float | None = None,
    output_level: int = logging.INFO,
    on_event: Callable[[Event], None] = lambda _: None,
) -> R:
    """Run `job` in a child process, and return its result or raise its error.

    `what` names the process in messages. It is killed after `hang_timeout` seconds without a
    heartbeat. What it prints is logged at `output_level`.
    """
    return supervise(
        Job(LAUNCHERS[resources.launcher], job, resources),
        what=what,
        preload=job.module,
        hang_timeout=hang_timeout,
        output_level=output_level,
        on_event=on_event,
    )
