"""Hands a job to sbatch, through submitit."""

import io
import os
import shlex
import sys
from contextlib import redirect_stderr
from pathlib import Path

from trainrelay import extras
from trainrelay.errors import UsageError
from trainrelay.process.job import SlurmAllocation
from trainrelay.process.launchers.slurm import commands, mailbox, node

# A node's task shares its CPUs among its ranks, and the job is of no use once one task has died.
_SRUN = "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL"
# sbatch prefers a variable SBATCH_OPTION to the script. These are not named after their options.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}
_RESERVED_VARIABLES = "REQUEUE", "NO_KILL", "OUTPUT", "ERROR", "OPEN_MODE", "WAIT", "ARRAY_INX"


def submit(allocation: SlurmAllocation, folder: Path, job_module: str, key: str) -> str:
    """Returns the job's id. It changes this process's environment, which becomes the job's."""
    with extras.needs_extra("slurm"):
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

    options = _options(allocation) | {"job_name": folder.name}
    environment = commands.environment() | {mailbox.KEY: key}
    for name in (*options, *_RESERVED_VARIABLES):
        environment.pop(f"SBATCH_{_VARIABLES.get(name, name.upper())}", None)
    os.environ.clear()
    os.environ.update(environment)
    # Without -P, a file in the working directory could stand in for a library.
    executor = submitit.SlurmExecutor(folder, python=f"{shlex.quote(sys.executable)} -P")
    # sbatch takes a backslash for an escape, even within the quotes that submitit adds.
    escaped = {k: v.replace("\\", "\\\\") if isinstance(v, str) else v for k, v in options.items()}
    executor.update_parameters(
        time=None, wckey=None, stderr_to_stdout=True, srun_args=_SRUN, additional_parameters=escaped
    )
    try:
        with redirect_stderr(io.StringIO()):  # submitit prints the error that it then raises
            return executor.submit(node.run_node, folder, job_module).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        raise commands.failure("sbatch", str(error)) from None


def try_submitting(allocation: SlurmAllocation) -> None:
    """Raise what `submit` would, and submit nothing."""
    extras.require("submitit", "slurm")
    check_folder(allocation.folder)
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in _options(allocation).items()
    ]
    commands.run("sbatch", "--test-only", *flags, "--wrap=true")


def check_folder(folder: Path) -> None:
    if not str(folder).isprintable() or {"%", "\\"} & set(str(folder)):
        raise UsageError(
            f"Slurm would take the path {str(folder)!r} for a pattern; "
            "set train.slurm.folder to one without % or \\"
        )


def _options(allocation: SlurmAllocation) -> dict[str, str | int]:
    """By submitit's names, so that these replace its own."""
    return {name.replace("-", "_"): value for name, value in allocation.options.items()} | {
        "nodes": allocation.nodes,
        "ntasks_per_node": 1,
        "export": "ALL",
        # The flow owns retries. A requeued job would go on under the same attempt's number.
        "no_requeue": True,
        # Slurm sends it to every process of the job, and submitit's SIGUSR2 would kill most.
        "signal": f"TERM@{allocation.save_seconds}",
    }
