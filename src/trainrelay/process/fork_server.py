"""Starts and stops the fork server, a process that imports torch once for all children."""

import atexit
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple

import psutil

from trainrelay import telemetry
from trainrelay.process import fork_server_main

# In the order in which a run needs them. The server imports ahead while it has no request.
_RUN_IMPORTS = (
    "torch",
    "torchmetrics",
    "trainrelay.training.jobs",
    "trainrelay.runs.pinned.hub_patches",
    "trainrelay.store.mlflow.runs",
    "mlflow.store.tracking.sqlalchemy_workspace_store",
    "mlflow.store.model_registry.sqlalchemy_workspace_store",
    "sqlalchemy.dialects.sqlite",
    "alembic.command",
    "alembic.config",
    "trainrelay.export.jobs",
    "trainrelay.export.formats.preload",
    "trainrelay.registry.jobs",
    "torch.distributed.launcher.api",
    "trainrelay.training.strategies.ddp",
    "trainrelay.training.strategies.fsdp",
)
ENVIRONMENT = {
    # The order of a set of strings must be the same in the process that resumes.
    "PYTHONHASHSEED": "0",
}
BEFORE_FORKING = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
"""Asking the CUDA driver whether there is a GPU would make it unusable after a fork.

A job's own process does ask it, because NVML also counts cards whose driver is too old.
"""

# It names an inherited socket. The server has no address, so no other process can reach it.
_LENT = "TRAINRELAY_FORK_SERVER"


class ForkServer(NamedTuple):
    pid: int
    requests: socket.socket
    process: subprocess.Popen[bytes] | None
    """None if another process has lent it to this one."""


_lock = threading.RLock()
_server: ForkServer | None = None


def start(import_ahead: Sequence[str] = _RUN_IMPORTS) -> ForkServer:
    """Start the fork server unless it runs. It imports in the background, so call this early."""
    global _server
    with _lock:
        telemetry.turn_off()
        if lent := os.environ.pop(_LENT, None):
            pid, descriptor = map(int, lent.split())
            os.set_inheritable(descriptor, False)
            _server = ForkServer(pid, socket.socket(fileno=descriptor), None)
        # It never writes, so a readable socket is a closed one. Unlike a wait for its process,
        # this works in a fork of this process too, which shares the fork server.
        if _server is None or wait([_server.requests], 0):
            stop()
            ours, theirs = socket.socketpair()
            arguments = str(theirs.fileno()), *import_ahead
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-Pum", fork_server_main.__name__, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | ENVIRONMENT | BEFORE_FORKING,
                    start_new_session=True,
                )
            _server = ForkServer(process.pid, ours, process)
        return _server


def lend() -> tuple[dict[str, str], int]:
    """The variable and the descriptor with which a new process uses this one's fork server."""
    server = start()
    return {_LENT: f"{server.pid} {server.requests.fileno()}"}, server.requests.fileno()


@atexit.register
def stop() -> None:
    global _server
    with _lock:
        if _server is not None:
            _server.requests.close()
            if _server.process:
                _server.process.kill()
                _server.process.wait()
            _server = None


def has_children() -> bool:
    with _lock, suppress(psutil.NoSuchProcess):
        return _server is not None and bool(psutil.Process(_server.pid).children())
    return False


def fork(module: str, descriptors: Sequence[int]) -> None:
    """Have the fork server import `module` and, if there are descriptors, start a child."""
    request = module.encode().ljust(fork_server_main.REQUEST_BYTES)
    # If the server dies just now, the caller sees its descriptors close, as for any lost child.
    with _lock, suppress(ConnectionError):
        socket.send_fds(start().requests, [request], descriptors)
