"""What the tests of faults do to a run, and what they look at afterwards."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.harness.project import Finished
from trainrelay.checkpoint.format import manifest
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.protocol.verify import verify_checkpoints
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
        time.sleep(0.05)
    return found


def paused_trainer(project, marker="paused"):
    file = project.folder / marker
    pid = wait_until(lambda: file.exists() and file.read_text())
    file.unlink()
    return psutil.Process(int(pid))


def go_on(project):
    project.write("go", "")


class Flow:
    """`flow_process.py`, started."""

    def __init__(self, project, *overrides, id="one", env=None, own_nursery=False):
        where = project.store.root if isinstance(project.store, FolderStore) else "mlflow"
        nursery = [] if own_nursery else [fork_server.start().fileno()]
        arguments = [*(nursery or [""]), where, project.recipe, id, *overrides]
        self.log = project.root / f"flow-{len(project._processes)}.log"
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", "tests.faults.flow_process", *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                pass_fds=nursery,
            )
        project._processes.append(self.process)

    def has_said(self, text):
        return text in self.log.read_text()

    def ended(self):
        self.process.stdin.close()
        with self.process.stdout:
            out = self.process.stdout.read()
        return Finished(self.process.wait(DEADLINE), out, self.log.read_text())


def together(project, ids, *overrides):
    """Flows that open their runs at the same moment."""
    flows = [Flow(project, *overrides, id=id, env={"WAIT_FOR_START": "1"}) for id in ids]
    wait_until(lambda: all(flow.has_said("ready to start") for flow in flows))
    for flow in flows:
        flow.process.stdin.close()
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
    """Keepers are the nursery's children, and all other processes work in the project's folders."""
    fork_server.start()
    nursery = psutil.Process(fork_server._server[0].pid)
    found = set(nursery.children(recursive=True))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(project.root):
                found.add(process)
    return [each for each in found - {nursery, psutil.Process()} if _is_alive(each)]


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
