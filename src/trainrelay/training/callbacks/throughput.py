"""Curves of the speed of training, its wait for data, and its peak memory."""

import resource
import sys
from time import perf_counter

import torch

from trainrelay.process import events
from trainrelay.training.callbacks.loggers import MetricLogger
from trainrelay.training.loop import Callback, Loop

_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1, 60


class ThroughputLogger(Callback):
    """Reads only the host's clock and counters, so it never waits for a GPU."""

    def __init__(self, loop: Loop, metric_logger: MetricLogger) -> None:
        self.loop, self.state, self.metric_logger = loop, loop.state, metric_logger
        self._total = events.Throughput(0, 0.0, 0.0, 0)
        self._started, self._due_at = perf_counter(), 0.0

    def on_step_done(self) -> None:
        if self.state.stopping or perf_counter() > self._due_at:
            self.add_point()

    def add_point(self) -> None:
        """The point stands for the steps since the last one."""
        loop, state, now, is_first = self.loop, self.state, perf_counter(), not self._due_at
        # A longer run gets its points more rarely.
        gap = min(max((now - self._started) / 50, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        self._due_at = now + gap
        samples, seconds, waited = loop.samples, loop.step_seconds, loop.wait_seconds
        loop.samples, loop.step_seconds, loop.wait_seconds = 0, 0.0, 0.0
        # An attempt's first step also starts the loader's workers, and may compile the model.
        if is_first and not state.stopping:
            return
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_RSS_UNIT
        values = {
            "system/samples_per_second": samples / seconds,
            "system/data_wait_share": waited / seconds,
            "system/peak_memory_mb": memory / 1e6,
        }
        gpu_memory = None
        if state.device.type == "cuda":
            gpu_memory = torch.cuda.max_memory_allocated(state.device)
            values["system/peak_gpu_memory_mb"] = gpu_memory / 1e6
        self.metric_logger.add(state.step, values)
        self._total += events.Throughput(samples, seconds, waited, memory, gpu_memory)
        events.emit(self._total)
