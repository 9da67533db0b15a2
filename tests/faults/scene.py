"""What the tests of faults do to a run, and what they look at afterwards."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from tests.harness.project import Finished
from trainrelay.checkpoint.format import manifest
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.process import fork_server
from trainrelay.runs.report import describe
from trainrelay.store.folder import FolderStore

ROOT = Path(__file__).parents[2]
DEADLINE = 300
# With these there is no save for a new best, so the checkpoints are at steps 5, 10, 15, 20 and 21.
EVERY_FIFTH = "monitor.every={steps: 1000}"


def at(step, do="kill", **args):
    return {"target": "trouble:At", "args": {"step": step, "do": do, **args}}


def at_write(pattern="", nth=1, do="kill"):
    return {"target": "trouble:AtWrite", "args": {"pattern": pattern, "nth": nth, "do": do}}


def hooks(*each):
    return f"train.hooks={json.dumps(each)}"


def troubled(key, nth, do="kill"):
    points = {"noise": 0.1} if key == "train" else {"count": 30, "seed": 1}
    spec = {"target": "trouble:Troubled", "args": {"nth": nth, "do": do, **points}}
    return f"data.{key}={json.dumps(spec)}"


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return found


def paused_trainer(project, marker="paused"):
    file = project.folder / marker
    pid = wait_until(lambda: file.exists() and file.read_text())
    file.unlink()
    return psutil.Process(int(pid))


def go_on(project):
    project.write("go", "")


@cache
def _flow_starter():
    """Starts `flow_process.py` once. It ends when this process closes the socket."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-m", "tests.faults.flow_process", str(theirs.fileno())]
    with theirs:
        return ours, subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()])


class Flow:
    """A run of the pipeline in a process of its own."""

    def __init__(self, project, *overrides, id="one", env=None, own_fork_server=False):
        request = {
            "store": str(project.store.root)
            if isinstance(project.store, FolderStore)
            else "mlflow",
            "arguments": [str(project.recipe), id, *overrides],
            "cwd": str(Path.cwd()),
            "env": os.environ | (env or {}),
        }
        self.log = project.root / f"flow-{len(project._processes)}.log"
        self._out = self.log.with_suffix(".out")
        (status, their_status), (their_stdin, stdin) = os.pipe(), os.pipe()
        files = [os.open(file, os.O_WRONLY | os.O_CREAT) for file in (self._out, self.log)]
        theirs = [their_status, their_stdin, *files]
        shared = [] if own_fork_server else [fork_server.start().requests.fileno()]
        socket.send_fds(_flow_starter()[0], [json.dumps(request).encode()], theirs + shared)
        for descriptor in theirs:
            os.close(descriptor)
        self.stdin, self._status = os.fdopen(stdin, "wb"), os.fdopen(status, "rb", buffering=0)
        self.process = psutil.Process(int(self._status.readline()))
        project._processes.append(self.process)

    def has_said(self, text):
        return text in self.log.read_text()

    def ended(self):
        self.stdin.close()
        with self._status:
            code = int(self._status.readline())
        return Finished(code, self._out.read_text(), self.log.read_text())


def together(project, ids, *overrides):
    """Flows that open their runs at the same moment."""
    flows = [Flow(project, *overrides, id=id, env={"WAIT_FOR_START": "1"}) for id in ids]
    wait_until(lambda: all(flow.has_said("ready to start") for flow in flows))
    for flow in flows:
        flow.stdin.close()
    return [flow.ended() for flow in flows]


def resumed_from(run):
    return [each["resumed_from"] for each in describe(run)["attempts"]]


def steps(run):
    return [each.step for each in read_history(run).live]


def status(run):
    report = describe(run)
    return report["status"], report["error"] and report["error"]["kind"]


def stored_files(run):
    return {path: run.files.get(path) for path in run.files.list(manifest.ROOT)}


def damage(run):
    return [how for each in verify_checkpoints(run) for how in each["damage"]]


def strays(run):
    history = read_history(run)
    used = {path for each in history.live for path in (each.position.path, *each.shard_paths)}
    return set(history.files) - used


def shard_file(run, step, group="model"):
    checkpoint = read_history(run).choose(step)
    shard = next(each for each in checkpoint.shards if each.group == group)
    return run.files.local(shard.path(checkpoint.attempt))


def manifest_file(run, step):
    return run.files.local(read_history(run).choose(step).position.path)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


def processes_of(project):
    """Keepers are the fork server's children. All other processes work in the project's folders."""
    server = psutil.Process(fork_server.start().pid)
    found = set(server.children(recursive=True))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(project.root):
                found.add(process)
    return [each for each in found - {server, psutil.Process()} if _is_alive(each)]


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
