"""Processes, such as servers, that stop when the process that started them ends, however it ends.

The tether is the process's standard input: a pipe that closes when the parent is gone.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainrelay.errors import TrainrelayError

HOST = "127.0.0.1"

_GRACE_SECONDS = 10
_PYTHON_M = sys.executable, "-Pm"


def start_tethered(module: str, *arguments: str, **popen_options: Any) -> subprocess.Popen[bytes]:
    """Run `python -m module` in a session of its own. The module calls `on_parent_exit`."""
    command = [*_PYTHON_M, module, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **popen_options)


def on_parent_exit(callback: Callable[[], object]) -> None:
    """In a tethered process: call `callback`, in a thread, once the parent has gone or let go."""

    def wait() -> None:
        os.read(0, 1)
        callback()

    threading.Thread(target=wait, daemon=True).start()


class Server:
    """`python -m` of `command`, which is to listen on `port`. Its output goes to `log`."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        port: int,
        log: Path,
        descriptors: Sequence[int] = (),
    ) -> None:
        self.name, self.port, self.log = name, port, log
        self.url = f"http://{HOST}:{port}"
        with log.open("ab") as output:
            self._process = start_tethered(
                __name__,
                *command,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                env=environment,
                pass_fds=descriptors,
            )

    def check_running(self) -> None:
        if self._process.poll() is not None:
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            said = f": {last}" if last else ""
            raise TrainrelayError(f"the {self.name} server stopped{said} (its log is {self.log})")

    def wait_until_ready(self) -> None:
        while True:
            self.check_running()
            with suppress(OSError), socket.create_connection((HOST, self.port), timeout=1):
                return
            time.sleep(0.05)

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()


def reserve_port(preferred: int = 0) -> socket.socket:
    """A socket on loopback that is bound and does not listen yet."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(preferred))
    try:
        reserved.bind((HOST, preferred))
    except OSError:
        reserved.bind((HOST, 0))
    # Or its closed connections would keep a restarted server from this port for a minute.
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    return reserved


def _run_server(command: Sequence[str]) -> None:
    """Stand between the parent and a server that knows nothing of the tether."""
    server = subprocess.Popen([*_PYTHON_M, *command], stdin=subprocess.DEVNULL, close_fds=False)

    def stop() -> None:
        server.terminate()
        time.sleep(_GRACE_SECONDS)
        server.kill()

    on_parent_exit(stop)
    server.wait()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _run_server(sys.argv[1:])
