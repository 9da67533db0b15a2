"""A user's file whose hooks and data sets go wrong on cue. Its folder is the working directory."""

import ctypes
import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

import psutil
import tiny
import torch

from trainrelay.model_zoo.objectives import Classification
from trainrelay.process import child, events


class At:
    """A hook that calls `do` at an event of a step, in the first `times` attempts to get there.

    It lets `skip` attempts pass before them. The first waits until the step `saved` is committed.
    """

    def __init__(self, step, do="kill", event="after_step", times=1, saved=None, skip=0):
        saves = _Saves()

        def cue(training):
            turn = _turn(f"{event}-{step}-{do}") - skip if training.step == step else 0
            if 1 <= turn <= times:
                if saved and turn == 1:
                    _wait_until(lambda: saved in saves.steps)
                globals()[do](training)

        setattr(self, event, cue)


class AtWrite:
    """A hook that calls `do` just before the nth change to a checkpoint's file that matches."""

    def __init__(self, pattern="", nth=1, do="kill"):
        self.pattern, self.left, self.do = pattern, nth, do

    def on_start(self, training):
        sys.addaudithook(self.audit)

    def audit(self, event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(".safetensors"):
            self.last_shard = Path(arguments[1])
        if (change := _change(event, arguments)) and re.search(self.pattern, change):
            self.left -= 1
            if self.left == 0 and _turn("write") == 1:
                globals()[self.do](self)


class ListWrites:
    def on_start(self, training):
        sys.addaudithook(self.audit)

    def audit(self, event, arguments):
        if change := _change(event, arguments):
            with Path("writes").open("a") as file:
                print(change, file=file)


class Troubled(tiny.Points):
    """A data set that calls `do` when it is asked for a sample for the nth time in a process."""

    def __init__(self, nth, do="kill", **points):
        super().__init__(**points)
        self.left, self.do = nth, do

    def __getitem__(self, index):
        self.left -= 1
        if self.left == 0 and _turn("sample") == 1:
            globals()[self.do](None)
        return super().__getitem__(index)


class Overflowing(Classification):
    def loss(self, model, batch):
        return super().loss(model, batch) * (float("inf") if torch.rand(()) < 0.3 else 1)


class Summing(tiny.Net):
    """Torch splits a long sum between threads, and so rounds it by their number."""

    def forward(self, x):
        return super().forward(x) * (torch.rand(300_000) * 1e-5).sum()


class Files(tiny.Points):
    def __init__(self, names=None):
        names = names or list_files()["names"]
        self.numbers = [int(Path("data", name).read_text()) for name in names]
        super().__init__(len(names), sum(self.numbers))

    def fingerprint(self):
        return sum(self.numbers)


def list_files():
    return {"names": sorted(file.name for file in Path("data").iterdir())}


def kill(_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_all(_):
    """The flow's process, the keeper, the trainer and its workers, with no time to react."""
    others = psutil.Process(int(os.environ["FLOW_PID"])), psutil.Process(os.getppid())
    # Whoever noticed the flow's death would end this process, and leave the keeper stopped.
    with child._lock:
        for each in others:
            each.suspend()
        while any(each.status() != psutil.STATUS_STOPPED for each in others):
            pass
        for each in others:
            each.kill()
        os.killpg(0, signal.SIGKILL)


def kill_flow(_):
    os.kill(int(os.environ["FLOW_PID"]), signal.SIGKILL)
    hang(_)


def kill_parent(_):
    """For a rank, that is the launcher."""
    os.kill(os.getppid(), signal.SIGKILL)
    hang(_)


def freeze(_):
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_all(_):
    os.kill(int(os.environ["FLOW_PID"]), signal.SIGSTOP)
    Path("frozen").write_text(str(os.getpid()))
    for worker in psutil.Process().children(recursive=True):
        worker.suspend()
    # Sent to the group, it would let this thread run on for a moment.
    signal.raise_signal(signal.SIGSTOP)


def segfault(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang(_):
    time.sleep(3600)


def pause(_):
    """Until the test lets it go on."""
    Path("paused").write_text(str(os.getpid()))
    _wait_until(Path("go").exists)
    Path("go").unlink()


def await_sigterm(_):
    """So that the signal has arrived before the step ends, however busy the machine is."""
    handler, arrived = signal.getsignal(signal.SIGTERM), []
    signal.signal(signal.SIGTERM, lambda *args: arrived.append(handler(*args)))
    Path("paused").write_text(str(os.getpid()))
    _wait_until(lambda: arrived)


def terminate_everything(_):
    """As a batch scheduler does."""
    workers = [each.pid for each in psutil.Process().children()]
    assert workers
    for pid in (*workers, os.getppid(), int(os.environ["FLOW_PID"]), os.getpid()):
        os.kill(pid, signal.SIGTERM)


def rot(hook):
    hook.last_shard.write_bytes(b"")


def rot_when_verified(_):
    """The next shard that this process opens to read is empty."""
    rotted = []

    def audit(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".safetensors") and not rotted:
            rotted.append(arguments[0])
            os.truncate(arguments[0], 0)

    sys.addaudithook(audit)


def fail(_):
    raise ConnectionResetError("the file server hiccupped")


def poison_batch(training):
    training.batches[0][0].fill_(float("nan"))


def poison_statistics(training):
    """The training loss does not use these, so it stays finite."""
    training.model.body[1].running_var.fill_(float("nan"))


def poison_weights(training):
    with torch.no_grad():
        training.model.head[1].weight[0, 0] = float("inf")


class _Saves:
    def __init__(self):
        self.steps = set()
        events.subscribe(events.CheckpointSaved, lambda saved: self.steps.add(saved.step))


def _change(event, arguments):
    if event == "open" and "w" in (arguments[1] or ""):
        verb, path = "create", arguments[0]
    elif event in ("os.rename", "os.remove"):
        verb, path = event.removeprefix("os."), arguments[event == "os.rename"]
    else:
        return None
    return f"{verb} {Path(path).name}" if "/checkpoints/" in str(path) else None


def _turn(name):
    """Counted in a file, which outlives the process."""
    with Path(f"{name}.count").open("a") as file:
        file.write("x")
        return file.tell()


def _wait_until(condition):
    while not condition():
        time.sleep(0.02)
