"""Watches the loss: for the curves, for the progress bar, and for NaN."""

import logging
import math
import statistics
import time
from collections import defaultdict, deque
from typing import Any

import torch

from trainrelay.errors import Diverged
from trainrelay.training.callbacks.metric_logger import MetricLogger
from trainrelay.training.device import Readback
from trainrelay.training.loop import Loop

progress_log = logging.getLogger("trainrelay.progress")

_READ_SECONDS = 0.2
# A gradient scaler skips a step that overflowed, but it cannot mend one that always does.
_SKIPS_ALLOWED = 25
_SMALLEST_SCALE = 1e-4

_Step = tuple[int, dict[str, torch.Tensor], float | torch.Tensor]
"""Its number, losses and learning rate."""


class LossLogger:
    def __init__(self, loop: Loop, curves: MetricLogger, label: str) -> None:
        self.loop, self.curves, self.label = loop, curves, label
        planned = (loop.training.total_steps or math.inf) - loop.first_step
        self.window = int(min(50, max(1, planned / 200)))
        """Steps whose mean is one point of the curve."""
        self._unread: list[_Step] = []
        self._coming: deque[Readback[tuple[list[_Step], float | torch.Tensor]]] = deque()
        self._window: dict[str, list[float]] = defaultdict(list)
        self._read_at = 0.0
        self._skips = 0
        self._rate: float | torch.Tensor = 0.0
        self._loss, self._finished = math.nan, False

    def before_step(self) -> None:
        rate = self.loop.training.optimizer.param_groups[0].get("lr")
        self._rate = rate.detach().clone() if isinstance(rate, torch.Tensor) else float(rate or 0)

    def after_step(self) -> None:
        self._unread.append((self.loop.training.step, self.loop.losses, self._rate))
        if time.monotonic() - self._read_at > _READ_SECONDS:
            self.read(wait=self.loop.training.stopping)

    def read(self, wait: bool = True) -> None:
        """Raises `Diverged`. Call it before anything is saved.

        Without `wait`, what a GPU has yet to compute is left for the next call.
        """
        self._read_at = time.monotonic()
        training, scaler = self.loop.training, self.loop.scaler
        # Unlike get_scale, this does not wait for a GPU.
        asked = scaler.scale(torch.ones((), device=training.device)) if scaler.is_enabled() else 1.0
        self._coming.append(Readback((self._unread, asked), training.device))
        self._unread, unread, seen = [], [], []
        scale: float | torch.Tensor = 1.0
        while self._coming and (wait or self._coming[0].has_arrived()):
            steps, scale = self._coming.popleft().wait()
            unread += steps
        for step, losses, rate in unread:
            values = {name: loss.item() for name, loss in losses.items()}
            if self._is_finite(values["loss"], step):
                seen.append(values["loss"])
                for name, value in values.items():
                    self._window[name].append(value)
            if step % self.window == 0:
                self._add_point(step, float(rate))
        if training.stopping and self._window:
            self._add_point(training.step, float(self._rate))
        if scale < _SMALLEST_SCALE:
            raise Diverged(
                f"the gradients are NaN or infinite at every scale by step {training.step}, so "
                "fp16 skips each update; the earlier checkpoints are kept. Start a run with "
                "train.precision: bf16 or fp32"
            )
        if unread:
            self._loss = statistics.fmean(seen or [math.nan])
        # Early stopping comes after the step's losses have been read.
        if unread or training.stopping != self._finished:
            self._finished = training.stopping
            progress = {
                "stage": self.label,
                "attempt": training.attempt,
                "step": training.step,
                "total": training.total_steps,
                "loss": self._loss,
                "finished": training.stopping,
            }
            progress_log.debug("step %d", training.step, extra={"progress": progress})

    def state_dict(self) -> dict[str, Any]:
        return {"window": dict(self._window), "skips": self._skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window, self._skips = defaultdict(list, state["window"]), state["skips"]

    def _add_point(self, step: int, rate: float) -> None:
        means = {f"train/{name}": sum(seen) / len(seen) for name, seen in self._window.items()}
        self.curves.add(step, means | {"train/lr": rate})
        self._window.clear()

    def _is_finite(self, loss: float, step: int) -> bool:
        self._skips = 0 if math.isfinite(loss) else self._skips + 1
        if self._skips > (_SKIPS_ALLOWED if self.loop.scaler.is_enabled() else 0):
            raise Diverged(
                f"the loss is {loss} in step {step}; the earlier checkpoints are kept. Look for "
                "bad samples, or start a run with a lower learning rate or with train.clip_norm"
            )
        return self._skips == 0
