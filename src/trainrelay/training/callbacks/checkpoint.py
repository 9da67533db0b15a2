"""Asks the checkpoint manager after each step whether to save, and whether to stop."""

import logging
from collections.abc import Callable

from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.evaluation.evidence import Evidence
from trainrelay.recipe.load import Stage
from trainrelay.training.callbacks.loss_logger import LossLogger
from trainrelay.training.callbacks.validation import ValidationCallback

log = logging.getLogger(__name__)


class CheckpointCallback:
    def __init__(
        self,
        manager: CheckpointManager,
        stage: Stage,
        losses: LossLogger,
        validation: ValidationCallback | None,
        evidence: Callable[[], Evidence | None],
    ) -> None:
        self.manager, self.stage, self.losses = manager, stage, losses
        self.validation, self.evidence = validation, evidence
        self.loop, self.training = losses.loop, losses.loop.training
        manager.outage_retry.at_risk = self._at_risk
        manager.defers_stop = True
        manager.catch_stop_signals()

    def after_step(self) -> None:
        manager, comm, step = self.manager, self.loop.strategy.comm, self.training.step
        wanted = self._must_save() or (
            comm.is_rank_zero and manager.is_due(step, self.loop.finished_epoch)
        )
        stop_signal, any_wants = comm.all_reduce_max(manager.stop_signal or 0, wanted)
        if stop_signal:
            manager.request_stop(stop_signal)
        if stop_signal or any_wants:
            self._save()
        if stop_signal and not self.training.stopping:
            manager.wait()
            log.info("saved step %d, and stopped", step)
            manager.stop_if_requested()

    def _save(self) -> None:
        self.losses.read()
        step, metrics, validation = self.training.step, self.training.metrics, self.validation
        monitor, best = (
            (validation.monitor, validation.ranking.best) if validation else (None, None)
        )
        info = CheckpointInfo(step, self.stage.index, finite(metrics), monitor, best)
        self.manager.save(info, self.evidence)

    def _must_save(self) -> bool:
        """These saves are never dropped: training waits for them."""
        step = self.training.step
        return (
            self.manager.must_save(step)
            or self.training.stopping
            or (self.validation is not None and step in self.validation.ranking)
            or step in self.stage.recipe.export.checkpoints
        )

    def _at_risk(self) -> str:
        live = self.manager.attempt.live
        safe = live[-1].step if live else 0
        return f"; {self.training.step - safe} steps since step {safe} are at risk"
