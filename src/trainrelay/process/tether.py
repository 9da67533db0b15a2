"""Runs a server that stops, with all of its processes, when the process that started it ends."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainrelay.errors import TrainrelayError

HOST = "127.0.0.1"

_GRACE_SECONDS = 10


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
        python = [sys.executable, "-Pm"]
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [*python, __name__, *python, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                env=environment,
                pass_fds=descriptors,
                start_new_session=True,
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


def _hold(command: Sequence[str]) -> None:
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)

    def stop_when_orphaned() -> None:
        os.read(0, 1)
        server.terminate()
        time.sleep(_GRACE_SECONDS)
        server.kill()

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    server.wait()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _hold(sys.argv[1:])
