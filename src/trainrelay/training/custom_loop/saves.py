"""A function's checkpoints: when one is due, what goes in it, and the stop that may follow."""

import logging
import signal
import time
from collections.abc import Callable, Mapping
from types import FrameType

from torch import Tensor, nn

from trainrelay.checkpoint import manual
from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.format.shard_file import is_plain
from trainrelay.checkpoint.metric_names import reported
from trainrelay.checkpoint.protocol import policy
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.save.finite_check import FiniteCheck
from trainrelay.checkpoint.save.saver import BackgroundSaver
from trainrelay.checkpoint.save.snapshot import Snapshot
from trainrelay.checkpoint.stateful import Stateful
from trainrelay.errors import Interrupted, UsageError
from trainrelay.process import child
from trainrelay.recipe.load import Stage
from trainrelay.store.outage_retry import OutageRetry
from trainrelay.training.callbacks.metric_logger import MetricLogger

log = logging.getLogger(__name__)

MODEL = "run.model"


class Saves:
    """Steps here are the function's own: they count from `first_step`, where its stage began."""

    def __init__(
        self,
        attempt: Attempt,
        stage: Stage,
        first_step: int,
        curves: MetricLogger,
        outage_retry: OutageRetry,
    ) -> None:
        self.attempt, self.stage, self.first_step = attempt, stage, first_step
        self.curves, self.outage_retry = curves, outage_retry
        self.monitor: dict[str, str] | None = None
        self.after_save: Callable[[], None] = lambda: None
        self.model = nn.Module()
        self.signal: int | None = None
        self.saver = BackgroundSaver(attempt, {}, None)
        self._soundness = FiniteCheck({})
        self._objects: Mapping[str, Stateful] = {}
        saved: list[CheckpointInfo] = [each for each in attempt.live if each.stage == stage.index]
        self.step = saved[-1].step - first_step if saved else 0
        """Of the newest checkpoint, or 0."""
        self._best = policy.ranked(saved)[:1]
        self._saved_at, self._is_asked = time.monotonic(), False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._ask_to_stop)

    @property
    def has_best(self) -> bool:
        """Whether a save has come with the monitored metric."""
        return bool(self._best)

    def hold(self, objects: Mapping[str, Stateful], weights: str | None) -> None:
        """From now on checkpoints hold `objects`."""
        self.saver.wait()
        self.saver = BackgroundSaver(
            self.attempt, objects, weights, self.stage.recipe.checkpoint.overlap
        )
        modules = {name: each for name, each in objects.items() if isinstance(each, nn.Module)}
        self._objects, self._soundness = objects, FiniteCheck(modules)

    def is_due(self, step: int, epoch: int | None, metrics: Mapping[str, float]) -> bool:
        child.heartbeat()
        self._is_asked, settings = True, self.stage.recipe.checkpoint
        busy, stored, kept = self.saver.busy(), self.first_step + step, settings.keep.every
        if step >= max(1, self.step) and self._is_best(self._standing(step, metrics)):
            return True
        if step <= self.step:
            self.stop_if_asked()
            return False
        if self.signal or (kept and stored % kept == 0):
            return True
        if policy.period_ends(settings.every, stored, epoch):
            return not (busy and self.outage_retry.waiting)
        elapsed = time.monotonic() - self._saved_at
        return not busy and policy.time_is_up(settings.every, elapsed, self.saver.cost)

    def save(self, step: int, metrics: Mapping[str, float]) -> None:
        """The newest step may be saved again, as with `Checkpointer`."""
        if step < max(1, self.step):
            raise self.out_of_order(step)
        self.saver.wait()
        if standing := manual.ranked(self.attempt, self._objects, self._standing(step, metrics)):
            # Only the function can read its own files, so its best comes with the model's weights.
            needs_model = standing.best == standing.step and self.saver.weights is None
            spare = {MODEL: self.model} if needs_model and _can_be_saved(self.model) else {}
            self.saver.objects = {**self._objects, **spare}
            self._save(standing)
        self.after_save()
        self.stop_if_asked()

    def save_result(self, step: int, metrics: Mapping[str, float]) -> None:
        """It names no best, since trainrelay's figures and the function's own may not compare."""
        self._save(self._standing(step, metrics))
        self.saver.wait()
        self.stop_if_asked()

    def out_of_order(self, step: int) -> UsageError:
        return UsageError(f"cannot save step {step}: steps must rise, from {self.step + 1} on")

    def _standing(self, step: int, metrics: Mapping[str, float]) -> CheckpointInfo:
        if self.monitor and (name := reported(self.monitor["metric"], metrics)):
            metrics = {**metrics, self.monitor["metric"]: metrics[name]}
        stored = self.first_step + step
        return CheckpointInfo(stored, self.stage.index, finite(metrics), self.monitor, None)

    def _is_best(self, standing: CheckpointInfo) -> bool:
        return any(best is standing for best in policy.ranked([*self._best, standing])[:1])

    def _save(self, standing: CheckpointInfo) -> None:
        is_repeated = standing.step == self.first_step + self.step

        def before(snapshot: Snapshot) -> None:
            self._soundness.check(snapshot, standing.step)
            self.outage_retry(self.curves.flush)
            if is_repeated:
                self.attempt.repeat_copy()

        self.saver.save(standing, before)
        self._best = policy.ranked([*self._best, standing])[:1]
        self.step, self._saved_at = standing.step - self.first_step, time.monotonic()

    def stop_if_asked(self) -> None:
        if self.signal:
            self.saver.wait()
            raise Interrupted(self.signal)

    def _ask_to_stop(self, number: int, _: FrameType | None) -> None:
        self.signal = number
        # A function that never asks when to save may not do so for hours.
        if not self._is_asked:
            raise Interrupted(number)


def _can_be_saved(model: nn.Module) -> bool:
    """A function that trains a model of its own may have done anything to this one."""
    return all(is_plain(each) for each in model.state_dict().values() if isinstance(each, Tensor))
