"""Every examination, in the order of the report."""

import logging
import os

from trainrelay.doctor import stores
from trainrelay.doctor.finding import Finding
from trainrelay.doctor.installs import installs
from trainrelay.errors import CodeError, Killed
from trainrelay.process import fork_server, supervise

_REINSTALL = {
    "torch": "install torch again, in a new virtual environment if it stays broken",
    "onnxruntime": "pip uninstall -y onnxruntime onnxruntime-gpu, then install trainrelay again",
}


def examine() -> list[Finding]:
    fork_server.start()
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "0")
    try:
        packages, answers = installs(), [*stores.home(), *stores.mlflow(), *stores.prefect()]
        devices = _in_child("devices", "torch") + _in_child("providers", "onnxruntime")
    finally:
        fork_server.stop()
    return [*packages, *devices, *answers]


def _in_child(job: str, library: str) -> list[Finding]:
    try:
        found: list[Finding] = supervise.call(
            f"trainrelay.doctor.devices:{job}",
            what=f"the process that tried {library}",
            hang_timeout=120,
            output_level=logging.DEBUG,
        )
    except (CodeError, Killed) as error:
        return [Finding(library, str(error).partition("\n")[0], _REINSTALL[library])]
    return found
