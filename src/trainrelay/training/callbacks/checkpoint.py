"""Decides after each step whether to save, and stops training when it is asked to."""

import logging
import signal
import time
from types import FrameType

from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.protocol import policy
from trainrelay.checkpoint.save.finite_check import FiniteCheck
from trainrelay.checkpoint.save.saver import BackgroundSaver
from trainrelay.checkpoint.save.snapshot import Snapshot
from trainrelay.errors import Interrupted
from trainrelay.recipe.load import Stage
from trainrelay.store.outage_retry import OutageRetry
from trainrelay.training.callbacks.loss_logger import LossLogger
from trainrelay.training.callbacks.validation import ValidationCallback

log = logging.getLogger(__name__)

# Prefect and most schedulers follow SIGTERM with SIGKILL after 30 s.
_OUTAGE_SECONDS_WHEN_STOPPING = 10


class CheckpointCallback:
    def __init__(
        self,
        saver: BackgroundSaver,
        stage: Stage,
        losses: LossLogger,
        validation: ValidationCallback | None,
        outage_retry: OutageRetry,
    ) -> None:
        self.saver, self.stage, self.losses = saver, stage, losses
        self.validation, self.outage_retry = validation, outage_retry
        self.loop, self.training = losses.loop, losses.loop.training
        self.soundness = FiniteCheck({"model": self.training.model})
        self.saved_at = time.monotonic()
        self.signal: int | None = None
        outage_retry.at_risk = self._at_risk
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._ask_to_stop)

    def after_step(self) -> None:
        comm = self.loop.strategy.comm
        wanted = self.signal or self._is_needed() or (comm.is_rank_zero and self._is_due())
        stopped_by, wanted = comm.all_reduce_max(self.signal or 0, wanted)
        if stopped_by:
            self._ask_to_stop(stopped_by)
        if stopped_by or wanted:
            self.save()
        if stopped_by and not self.training.stopping:
            self.saver.wait()
            log.info("saved step %d, and stopped", self.training.step)
            raise Interrupted(stopped_by)

    def save(self) -> None:
        self.losses.read()
        step, validation = self.training.step, self.validation
        standing = CheckpointInfo(
            step,
            self.stage.index,
            finite(self.training.metrics),
            validation.monitor if validation else None,
            validation.ranking.best if validation else None,
        )

        def before(snapshot: Snapshot) -> None:
            self.soundness.check(snapshot, step)
            # Or a kill would leave a gap in the curves, before the step that is resumed.
            self.outage_retry(self.losses.curves.flush)

        self.saver.save(standing, before)
        self.saved_at = time.monotonic()

    def _is_needed(self) -> bool:
        """These saves are never dropped: training waits for them."""
        recipe, step = self.stage.recipe, self.training.step
        every = recipe.checkpoint.keep.every
        return (
            self.training.stopping
            or (self.validation is not None and step in self.validation.ranking)
            or (every is not None and step % every == 0)
            or step in recipe.export.checkpoints
        )

    def _is_due(self) -> bool:
        cadence, busy = self.stage.recipe.checkpoint.every, self.saver.busy()
        if policy.period_ends(cadence, self.training.step, self.loop.finished_epoch):
            return self._wait_unless_out()
        elapsed = time.monotonic() - self.saved_at
        return not busy and policy.time_is_up(cadence, elapsed, self.saver.cost)

    def _wait_unless_out(self) -> bool:
        """Wait for the last save, but train on through an outage."""
        while self.saver.busy() and not self.outage_retry.waiting:
            self.saver.settle(0.05)
        return not self.saver.busy()

    def _at_risk(self) -> str:
        live = self.saver.attempt.live
        safe = live[-1].step if live else 0
        return f"; {self.training.step - safe} steps since step {safe} are at risk"

    def _ask_to_stop(self, number: int, _: FrameType | None = None) -> None:
        self.signal = number
        self.outage_retry.seconds = min(self.outage_retry.seconds, _OUTAGE_SECONDS_WHEN_STOPPING)
