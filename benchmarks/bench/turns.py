"""Training runs that take short turns on the machine, each frozen while it is another's.

A shared machine's speed drifts by a third within a minute, which hides a cost of 3% between runs
that follow each other. A frozen process's background threads are frozen too, so its saves are paid
for in its own turns.
"""

import itertools
import os
import select
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil


def taking_turns(model, steps, pipe):
    """Has `model` end its process's turn every `steps` training steps."""
    calls = itertools.count(1)

    def count(module, _):
        if module.training and next(calls) % steps == 0:
            Path(pipe).write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)

    model.register_forward_pre_hook(count)
    return model


def race(contestants, turns):
    """Calls each with the pipe for its model. Gives its `result`, and the `seconds` of its `turns`.

    The first turn holds the start, and is not timed. Nor is what follows the last.
    """
    with (
        TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(contestants)) as pool,
        ExitStack() as stack,
    ):
        runners = {}
        for name, train in contestants.items():
            runner = runners[name] = _Runner(pool, train, Path(folder, str(len(runners))))
            stack.callback(runner.close)
            runner.wait()
        for _ in range(turns - 1):
            for runner in runners.values():
                runner.take_turn()
        return {
            name: {"seconds": sum(runner.turns), "turns": runner.turns, "result": runner.finish()}
            for name, runner in runners.items()
        }


class _Runner:
    def __init__(self, pool, train, pipe):
        os.mkfifo(pipe)
        self.pipe, self.process, self.turns = os.open(pipe, os.O_RDWR), None, []
        self.future = pool.submit(train, str(pipe))

    def take_turn(self):
        started = time.perf_counter()
        self.process.resume()
        self.turns.append(self.wait() - started)

    def wait(self):
        """Until the process is frozen. Returns the time at which its turn ended."""
        while not select.select([self.pipe], [], [], 1)[0]:
            if self.future.done():
                raise self.future.exception() or RuntimeError("a run ended with turns left")
        ended = time.perf_counter()
        self.process = psutil.Process(int(os.read(self.pipe, 32)))
        while self.process.status() != psutil.STATUS_STOPPED:
            time.sleep(0.001)
        return ended

    def finish(self):
        self.process.resume()
        return self.future.result()

    def close(self):
        if self.process and not self.future.done():
            with suppress(psutil.NoSuchProcess):
                self.process.kill()
        os.close(self.pipe)
