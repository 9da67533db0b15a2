"""A function's checkpoints: when one is due, what goes in it, and the stop that may follow."""

import logging
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import FrameType

from torch import nn

from trainrelay.checkpoint import policy
from trainrelay.checkpoint.attempt import Attempt
from trainrelay.checkpoint.manifest import Standing, finite
from trainrelay.checkpoint.saver import Saver
from trainrelay.checkpoint.snapshot import Snapshot, Stateful
from trainrelay.checkpoint.sound import Soundness
from trainrelay.errors import Interrupted, UsageError
from trainrelay.process import child
from trainrelay.recipe.load import Stage
from trainrelay.store.patience import Patience
from trainrelay.training.curves import Curves

log = logging.getLogger(__name__)


class Saves:
    """Steps here are the function's own: they count from `first_step`, where its stage began."""

    def __init__(
        self, attempt: Attempt, stage: Stage, first_step: int, curves: Curves, patience: Patience
    ) -> None:
        self.attempt, self.stage, self.first_step = attempt, stage, first_step
        self.curves, self.patience = curves, patience
        self.monitor: dict[str, str] | None = None
        self.after_save: Callable[[], None] = lambda: None
        self.signal: int | None = None
        self.saver = Saver(attempt, {}, None)
        self._soundness = Soundness({})
        self._saved: list[Standing] = [each for each in attempt.live if each.stage == stage.index]
        self._saved_at, self._is_asked = time.monotonic(), False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._ask_to_stop)

    @property
    def step(self) -> int:
        """Of the newest checkpoint, or 0."""
        return self._saved[-1].step - self.first_step if self._saved else 0

    def hold(self, objects: Mapping[str, Stateful], weights: str | None) -> None:
        """From now on checkpoints hold `objects`."""
        self.saver.wait()
        self.saver = Saver(self.attempt, objects, weights, self.stage.recipe.checkpoint.overlap)
        modules = {name: each for name, each in objects.items() if isinstance(each, nn.Module)}
        self._soundness = Soundness(modules)

    def is_due(self, step: int, epoch: int | None) -> bool:
        child.beat()
        self._is_asked, settings = True, self.stage.recipe.checkpoint
        busy, stored, kept = self.saver.busy(), self.first_step + step, settings.keep.every
        if step <= self.step:
            self.stop_if_asked()
            return False
        if self.signal or (kept and stored % kept == 0):
            return True
        if policy.period_ends(settings.every, stored, epoch):
            return not (busy and self.patience.waiting)
        elapsed = time.monotonic() - self._saved_at
        return not busy and policy.time_is_up(settings.every, elapsed, self.saver.cost)

    def save(self, step: int, metrics: Mapping[str, float], ranked: bool = True) -> None:
        if step <= self.step:
            raise UsageError(f"cannot save step {step}: steps must rise, from {self.step + 1} on")
        stored = self.first_step + step
        standing = Standing(stored, self.stage.index, finite(metrics), self.monitor, None)
        best = policy.ranked([*self._saved, standing])[:1] if ranked else []
        standing = replace(standing, best=best[0].step if best else None)

        def before(snapshot: Snapshot) -> None:
            self._soundness.check(snapshot, stored)
            self.patience(self.curves.flush)

        self.saver.save(standing, before)
        self._saved, self._saved_at = [*best, standing], time.monotonic()
        self.after_save()
        self.stop_if_asked()

    def stop_if_asked(self) -> None:
        if self.signal:
            self.saver.wait()
            raise Interrupted(self.signal)

    def _ask_to_stop(self, number: int, _: FrameType | None) -> None:
        self.signal = number
        # A function that never asks when to save may not do so for hours.
        if not self._is_asked:
            raise Interrupted(number)
