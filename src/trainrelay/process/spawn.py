"""The parent's handle on the nursery."""

import atexit
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait

import psutil

from trainrelay import telemetry

# In the order in which a run needs them. The nursery imports ahead while it has no request.
_PRELOAD = (
    "torch",
    "torchmetrics",
    "trainrelay.training.stage",
    "torch._dynamo",
    "trainrelay.store.mlflow.runs",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
    "trainrelay.export.job",
    "torch.onnx._internal.exporter._compat",
    "trainrelay.registry.jobs",
)
ENVIRONMENT = {
    # The order of a set of strings must be the same in the process that resumes.
    "PYTHONHASHSEED": "0",
    # Asking the CUDA driver whether there is a GPU would make it unusable after a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}

_lock = threading.RLock()
_nursery: tuple[subprocess.Popen[bytes], socket.socket] | None = None


def start(preload: Sequence[str] = _PRELOAD) -> socket.socket:
    """Start the nursery unless it runs. It imports in the background, so call this early."""
    global _nursery
    with _lock:
        # It never writes, so a readable socket is a closed one. Unlike a wait for its process,
        # this works in a fork of this process too, which shares the nursery.
        if _nursery is None or wait([_nursery[1]], 0):
            stop()
            telemetry.turn_off()
            ours, theirs = socket.socketpair()
            with theirs:
                command = ["-Pum", "trainrelay.process.fork_server", str(theirs.fileno()), *preload]
                process = subprocess.Popen(
                    [sys.executable, *command],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | ENVIRONMENT,
                    start_new_session=True,
                )
            _nursery = process, ours
        return _nursery[1]


@atexit.register
def stop() -> None:
    global _nursery
    with _lock:
        if _nursery is not None:
            process, requests = _nursery
            requests.close()
            process.kill()
            process.wait()
            _nursery = None


def has_children() -> bool:
    with _lock, suppress(psutil.NoSuchProcess):
        return _nursery is not None and bool(psutil.Process(_nursery[0].pid).children())
    return False


def fork(module: str, descriptors: Sequence[int]) -> None:
    """Have the nursery import `module` and start a child with these descriptors."""
    # If the nursery dies just now, the caller sees its descriptors close, as for any lost child.
    with _lock, suppress(ConnectionError):
        socket.send_fds(start(), [module.encode()], descriptors)
