"""Slurm's commands. submitit asks sacct for a job's state, and many clusters have no accounting."""

import os
import re
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from trainrelay.errors import Killed, TrainrelayError, UsageError

# These describe a job that the flow itself runs in, or would filter what the commands see.
_MISLEADING = re.compile(
    r"SLURM_(?!CONF|CLUSTERS$|JWT$).*|(SLURMD|SRUN|SQUEUE|SCANCEL|SINFO|SUBMITIT)_.*"
)
_PASSING = re.compile(
    r"Unable to contact|timed out|temporarily|Zero Bytes|standby mode|MaxSubmit|GrpSubmit", re.I
)
_ENDED = re.compile(
    "BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT|GONE"
)
_FIELDS = "JobID", "State", "Reason", "TimeLeft", "PreemptTime", "Name", "Partition"


class JobState(NamedTuple):
    id: str = ""
    state: str = "GONE"
    """Slurm forgets a job a few minutes after its end."""
    reason: str = ""
    time_left: str = ""
    preempt_time: str = ""
    name: str = ""
    partitions: str = ""

    @property
    def has_ended(self) -> bool:
        return bool(_ENDED.fullmatch(self.state))

    @property
    def was_preempted(self) -> bool:
        """A job that leaves within its grace time may count as completed."""
        return self.state == "PREEMPTED" or self.preempt_time[:1].isdigit()

    @property
    def seconds_left(self) -> float:
        if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", self.time_left)):
            return 0 if self.time_left == "INVALID" else float("inf")  # past its limit, or has none
        units = 86400, 3600, 60, 1
        return sum(int(n or 0) * unit for n, unit in zip(found.groups(), units, strict=True))


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _MISLEADING.fullmatch(name)}


def state_of(name: str) -> JobState:
    return next(iter(_squeue("--states=all", f"--name={name}")), JobState())


def cancel(prefixes: Iterable[str]) -> list[JobState]:
    """Cancel this user's jobs whose names begin so. Returns those that had not ended yet."""
    beginnings = tuple(prefixes)
    jobs = [job for job in _squeue() if job.name.startswith(beginnings) and not job.has_ended]
    if ids := [job.id for job in jobs if job.state != "COMPLETING"]:
        run("scancel", "--quiet", *ids)
    return jobs


def hosts(partition: str | None) -> set[str]:
    chosen = f"--partition={partition}" if partition else "--all"
    return set(re.findall(r"\|(\S+)", run("sinfo", "--noheader", "--format=|%n", chosen)))


def run(*command: str) -> str:
    try:
        done = subprocess.run(
            command, env=environment(), input="", capture_output=True, errors="replace"
        )
    except OSError as error:  # Login nodes limit the number of a user's processes.
        raise Killed(f"cannot start {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise failure(command[0], done.stderr)
    return done.stdout


def failure(command: str, said: str) -> TrainrelayError:
    """An error that the flow retries if its cause may pass, and else one for the user to mend."""
    lines = (re.sub(r"^\w+: (error: |fatal: )?", "", line) for line in said.strip().splitlines())
    cause = "; ".join(line for line in lines if not line.startswith("Try "))
    if _PASSING.search(cause):
        return Killed(f"{command} failed: {cause}")
    if command != "sbatch":
        return UsageError(f"{command} failed: {cause}; check that `sinfo` works here")
    return UsageError(f"sbatch refused the job: {cause}; check train.slurm against `sinfo`")


def _squeue(*filters: str) -> list[JobState]:
    fields = ",".join(f"{name}:|" for name in _FIELDS)
    text = run("squeue", "--me", "--all", "--noheader", f"--Format={fields}", *filters)
    rows = (line.split("|") for line in text.splitlines())
    return [JobState(*row[: len(_FIELDS)]) for row in rows if len(row) > len(_FIELDS)]
