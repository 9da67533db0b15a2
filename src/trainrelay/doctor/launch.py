"""`trainrelay doctor`: checks the packages, the devices and the stores."""

import logging
import os
from typing import TYPE_CHECKING

from trainrelay.doctor import checks
from trainrelay.doctor.finding import Finding
from trainrelay.doctor.slurm import check_slurm
from trainrelay.errors import CodeError, Killed
from trainrelay.process import fork_server
from trainrelay.process.job import Job, LazyJobs
from trainrelay.process.launch import run_job

if TYPE_CHECKING:
    from trainrelay.doctor import jobs
else:
    jobs = LazyJobs(__name__)

_REINSTALL = {
    "torch": "install torch again, in a new virtual environment if it stays broken",
    "onnxruntime": "pip uninstall -y onnxruntime onnxruntime-gpu, then install trainrelay again",
}


def examine() -> list[Finding]:
    fork_server.start(import_ahead=["trainrelay.doctor.jobs"])
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "0")
    try:
        packages = checks.check_packages()
        answers = [*checks.check_home(), *checks.check_mlflow(), *checks.check_prefect()]
        answers += check_slurm()
        devices = check_library("torch", Job(jobs.check_devices))
        providers = check_library("onnxruntime", Job(jobs.check_onnx_runtime))
    finally:
        fork_server.stop()
    return [*packages, *devices, *providers, *answers]


def check_library(library: str, job: Job[list[Finding]]) -> list[Finding]:
    what = f"the process that tried {library}"
    try:
        return run_job(job, what=what, hang_timeout=120, output_level=logging.DEBUG)
    except (CodeError, Killed) as error:
        return [Finding(library, str(error).partition("\n")[0], _REINSTALL[library])]
