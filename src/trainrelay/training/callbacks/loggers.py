"""The run's curves: sends their points to the store, and reads each step's loss."""

import math
import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from trainrelay.errors import Diverged, Outage
from trainrelay.process import events
from trainrelay.store.base import Point, Run
from trainrelay.store.outage_retry import without_retry
from trainrelay.training.device import Readback
from trainrelay.training.loop import Callback, Loop

# Each send holds the interpreter for some 20 ms. A save sends the points too.
_FLUSH_SECONDS = 15
_READ_SECONDS = 0.2
# A gradient scaler skips a step that overflowed, but it cannot mend one that always does.
_SKIPS_ALLOWED = 25
_SMALLEST_SCALE = 1e-4

_StepLosses = tuple[int, dict[str, torch.Tensor], float | torch.Tensor]
"""Its number, losses and learning rate."""


class MetricLogger:
    """Sends curves to the store without ever making training wait for it."""

    def __init__(self, run: Run, silent: bool = False) -> None:
        """All ranks but rank 0 are `silent`."""
        self._run, self._silent = without_retry(run), silent
        # A resume repeats steps, and MLflow would show both points.
        self._logged = {} if silent else run.logged()
        self._points: list[Point] = []
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._keep_flushing, name="trainrelay-curves", daemon=True).start()

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if not self._silent and step > self._logged.get(name, -1):
                self._points.append(Point(name, value, step, time.time()))

    def flush(self) -> None:
        with self._lock:
            if points := self._points[:]:
                self._run.log(points)
                del self._points[: len(points)]

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_FLUSH_SECONDS)
            with suppress(Outage):  # The points stay, and the next save reports the outage.
                self.flush()


class LossLogger(Callback):
    """Logs each step's loss, reports progress, and stops training if the loss is not finite."""

    def __init__(self, loop: Loop, metric_logger: MetricLogger, stage_name: str) -> None:
        self.state, self.train_step = loop.state, loop.train_step
        self.metric_logger, self.stage_name = metric_logger, stage_name
        planned = (loop.state.total_steps or math.inf) - loop.first_step
        self.window = int(min(50, max(1, planned / 200)))
        """Steps whose mean is one point of the curve."""
        self._unread: list[_StepLosses] = []
        self._in_transit: deque[Readback[tuple[list[_StepLosses], float | torch.Tensor]]] = deque()
        self._window: dict[str, list[float]] = defaultdict(list)
        self._read_at = 0.0
        self._skips = 0
        self._rate: float | torch.Tensor = 0.0
        self._loss, self._finished = math.nan, False

    def before_forward(self) -> None:
        rate = self.state.optimizer.param_groups[0].get("lr")
        self._rate = rate.detach().clone() if isinstance(rate, torch.Tensor) else float(rate or 0)

    def after_step(self) -> None:
        self._unread.append((self.state.step, self.train_step.losses, self._rate))
        if time.monotonic() - self._read_at > _READ_SECONDS:
            self.read(wait=self.state.stopping)

    def read(self, wait: bool = True) -> None:
        """Raises `Diverged`. Call it before anything is saved.

        Without `wait`, what a GPU has yet to compute is left for the next call.
        """
        self._read_at = time.monotonic()
        state, scaler = self.state, self.train_step.scaler
        # Unlike get_scale, this does not wait for a GPU.
        newest = scaler.scale(torch.ones((), device=state.device)) if scaler.is_enabled() else 1
        self._in_transit.append(Readback((self._unread, newest), state.device))
        self._unread, unread, seen = [], [], []
        scale: float | torch.Tensor = 1.0
        while self._in_transit and (wait or self._in_transit[0].has_arrived()):
            steps, scale = self._in_transit.popleft().wait()
            unread += steps
        for step, losses, rate in unread:
            values = {name: loss.item() for name, loss in losses.items()}
            if self._is_finite(values["loss"], step):
                seen.append(values["loss"])
                for name, value in values.items():
                    self._window[name].append(value)
            if step % self.window == 0:
                self._add_point(step, float(rate))
        if state.stopping and self._window:
            self._add_point(state.step, float(self._rate))
        if scale < _SMALLEST_SCALE:
            raise Diverged(
                f"the gradients are NaN or infinite at every scale by step {state.step}, so "
                "fp16 skips each update; the earlier checkpoints are kept. Start a run with "
                "train.precision: bf16 or fp32"
            )
        if unread:
            self._loss = statistics.fmean(seen or [math.nan])
        # Early stopping comes after the step's losses have been read.
        if unread or state.stopping != self._finished:
            self._finished = state.stopping
            where = self.stage_name, state.attempt, state.step, state.total_steps
            events.emit(events.TrainProgress(*where, self._loss, state.stopping))

    def state_dict(self) -> dict[str, Any]:
        return {"window": dict(self._window), "skips": self._skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window, self._skips = defaultdict(list, state["window"]), state["skips"]

    def _add_point(self, step: int, rate: float) -> None:
        means = {f"train/{name}": sum(seen) / len(seen) for name, seen in self._window.items()}
        self.metric_logger.add(step, means | {"train/lr": rate})
        self._window.clear()

    def _is_finite(self, loss: float, step: int) -> bool:
        self._skips = 0 if math.isfinite(loss) else self._skips + 1
        if self._skips > (_SKIPS_ALLOWED if self.train_step.scaler.is_enabled() else 0):
            raise Diverged(
                f"the loss is {loss} in step {step}; the earlier checkpoints are kept. Look for "
                "bad samples, or start a run with a lower learning rate or with train.clip_norm"
            )
        return self._skips == 0
