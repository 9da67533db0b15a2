"""The fork server: the process that children fork from. It has imported torch, and never uses it.

multiprocessing's fork server would import the user's main script again in every child, and leaves
its children alive when the flow is killed. Here a keeper stands between the server and each child.
It runs none of the user's code, so it can always kill the child's process group. It does so when
the child ends, and when the parent dies and so closes its end of a pipe, the lifeline.
"""

import importlib
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from trainrelay.disk.scratch import clear_abandoned
from trainrelay.process import child
from trainrelay.process.gc_freeze import gc_frozen

REQUEST_BYTES = 256
"""A request is a module's name. It is padded to this size, since the socket keeps no boundaries."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(requests: socket.socket, preload: list[str]) -> None:
    os.chdir("/")  # It outlives the folder that it was started in, and torch needs one to import.
    # A scheduler may signal every process of a job. What that means is the parent's to decide.
    for number in (*_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    while True:
        while preload and not select.select([requests], [], [], 0)[0]:
            _import(preload.pop(0))
        module, descriptors, *_ = socket.recv_fds(requests, REQUEST_BYTES, 3)
        if not module:
            return
        _import(module.decode().rstrip())
        if descriptors:
            _fork(_run_keeper, requests, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _import(module: str) -> None:
    # Imports may wait for programs of their own, which an ignored SIGCHLD would break.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # After an error the child imports it again, and has a channel to report that on.
    with suppress(Exception), gc_frozen():
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(ChildProcessError):  # a keeper that ended meanwhile would stay a zombie
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork(function: Callable[..., None], *args: object) -> int:
    if pid := os.fork():
        return pid
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _run_keeper(requests: socket.socket, channel: int, output: int, lifeline: int) -> None:
    requests.close()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = _fork(_run_child, channel, output, lifeline)
    with suppress(OSError):  # the child does the same; whichever comes first
        os.setpgid(pid, pid)
    os.close(channel)
    os.close(output)
    parent = Connection(lifeline)

    def kill_when_orphaned() -> None:
        parent.poll(None)
        kill_group(pid)

    threading.Thread(target=kill_when_orphaned, daemon=True).start()
    with suppress(OSError):
        parent.send(pid)
    _, status = os.waitpid(pid, 0)
    kill_group(pid)
    clear_abandoned()
    with suppress(OSError):
        parent.send(os.waitstatus_to_exitcode(status))


def _run_child(channel: int, output: int, lifeline: int) -> None:
    os.setpgid(0, 0)
    os.close(lifeline)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    child.main(Connection(channel))


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    os._exit(0)
