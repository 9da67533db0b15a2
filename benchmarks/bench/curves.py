"""What the curves of throughput and memory add to a step.

0.3% is far below the difference between any two runs. So the CPU time of the measuring is taken on
its own, with steps that do nothing, and set beside that of a real step.
"""

import itertools
import time
from types import SimpleNamespace

import torch

from benchmarks.bench.results import Result, Target, interleaved
from benchmarks.bench.workloads import Images, SmallCnn, bare_loop
from trainrelay.data.training import DataPosition, StepBatches
from trainrelay.recipe.schema import TrainConfig
from trainrelay.store.lookup import default_store
from trainrelay.training.callbacks.loggers import _FLUSH_SECONDS, MetricLogger
from trainrelay.training.callbacks.throughput import _SHORTEST_SECONDS, ThroughputLogger
from trainrelay.training.loop import Loop
from trainrelay.training.state import TrainState


def measure(scratch, quick):
    curves = MetricLogger(default_store().open("bench", "curves"))
    steps, numbers = (20 if quick else 200), itertools.count(1)
    contestants = {
        "step": lambda: _cpu_time(bare_loop, SmallCnn(), Images(64 * steps), steps) / steps,
        "each step": lambda: _loop_time(100 * steps),
        "with points": lambda: _flush_time(curves, numbers, _FLUSH_SECONDS // _SHORTEST_SECONDS),
        "without": lambda: _flush_time(curves, numbers, 0),
    }
    samples = interleaved(contestants, 3 if quick else 9)
    costs = [
        each_step + step * (with_points - without) / _FLUSH_SECONDS
        for step, each_step, with_points, without in zip(*samples.values(), strict=True)
    ]
    both = {"the step": samples["step"], "its curves": costs}
    yield Result("A step of a small CNN", "ms", both, [Target("the step", 0.003, "its curves")])


def _loop_time(steps):
    """For one step. It counts all of the loop's own work, which is more than the measuring."""
    loop, curves_apart = _idle_loop(steps), SimpleNamespace(add=lambda *_: None)
    batches = itertools.repeat(StepBatches([], [], DataPosition(), 64))
    return _cpu_time(loop.run, batches, [ThroughputLogger(loop, curves_apart)]) / steps


def _flush_time(curves, numbers, points):
    """From one flush to the next, with the most points that there are in that time."""
    logger = ThroughputLogger(loop := _idle_loop(1), curves)
    loop.state.stop()

    def add_and_flush():
        curves.add(next(numbers), {"train/loss": 1.0})
        for _ in range(points):
            loop.state.step, loop.step_seconds = next(numbers), 1.0
            logger.add_point()
        curves.flush()

    return _cpu_time(add_and_flush)


def _idle_loop(steps):
    state = TrainState(None, None, torch.device("cpu"), attempt=1, step=0, total_steps=steps)
    idle = SimpleNamespace(objective=None, strategy=None, zero_grad=int, run=id)
    return Loop(state, idle, TrainConfig(steps=steps))


def _cpu_time(function, *args):
    started = time.thread_time()
    function(*args)
    return time.thread_time() - started
