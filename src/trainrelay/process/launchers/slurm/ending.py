"""What it means that a Slurm job has ended without a result, or has not begun."""

import re

from trainrelay.errors import Interrupted, Killed, Preempted, TrainrelayError, UsageError
from trainrelay.process.launchers.slurm.commands import JobState

# Slurm may send its warning this much earlier than it was asked to.
_EARLY_SECONDS = 60
# Slurm queues a job that is past one of these limits, and never starts it.
_HOPELESS = re.compile(r"PartitionTimeLimit|\w+PerJob\w*|DependencyNeverSatisfied")
_STATES = {
    "CANCELLED": "was cancelled (to stop the run, stop its flow)",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "lost a node",
    "DEADLINE": "missed its deadline",
    "OUT_OF_MEMORY": "ran out of memory; raise train.slurm.options.mem",
}


def explain(
    error: Killed | Interrupted, job: JobState, save_seconds: int, has_saved: bool
) -> TrainrelayError:
    """The error to report for `error`, which the ranks gave though the flow did not stop them."""
    name, was_signalled = f"Slurm job {job.id}", isinstance(error, Interrupted)
    if job.was_preempted:
        return Preempted(f"{name} was preempted")
    if job.state in _STATES:
        return Killed(f"{name} {_STATES[job.state]}")
    was_warned = was_signalled and job.seconds_left <= save_seconds + _EARLY_SECONDS
    if job.state != "TIMEOUT" and not was_warned:
        return Killed(f"{name} was {error}") if was_signalled else error
    if has_saved:
        return Preempted(f"{name} reached its time limit")
    # This one counts as a failure, or a limit that is too short would be tried for ever.
    return Killed(f"{name} reached its time limit with nothing saved; raise train.slurm.minutes")


def refuse_if_hopeless(job: JobState) -> None:
    """The reason of a job that waits in several partitions may hold for only one of them."""
    if job.state == "PENDING" and _HOPELESS.fullmatch(job.reason) and "," not in job.partitions:
        raise UsageError(
            f"Slurm job {job.id} would never start ({job.reason}); ask for less in train.slurm"
        )
