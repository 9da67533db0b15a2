"""Asks the checkpoint manager after each step whether to save, and whether to stop."""

import logging

from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.training.loop import Callback
from trainrelay.training.trainer import Trainer

log = logging.getLogger(__name__)

# The saved objects that are the same on every rank.
_REPLICATED = ("model", "optimizer", "ema", "ema_residuals", "eval_point")


class CheckpointCallback(Callback):
    def __init__(self, manager: CheckpointManager, trainer: Trainer) -> None:
        self.manager, self.trainer, self.stage = manager, trainer, trainer.builder.stage
        self.loop, self.state, self.validation = trainer.loop, trainer.state, trainer.validation
        weights, flush = trainer.eval_weights.name, trainer.metric_logger.flush
        manager.track(trainer.objects, weights, flush, finite=["model"], replicated=_REPLICATED)
        manager.outage_retry.at_risk = self._at_risk
        manager.defers_stop = True
        manager.catch_stop_signals()

    def on_step_done(self) -> None:
        manager, comm, step = self.manager, self.loop.strategy.comm, self.state.step
        wanted = self._must_save() or (
            comm.is_rank_zero and manager.is_due(step, self.loop.finished_epoch)
        )
        stop_signal, any_wants = comm.all_reduce_max(manager.stop_signal or 0, wanted)
        if stop_signal:
            manager.request_stop(stop_signal)
        if stop_signal or any_wants:
            self._save()
        if stop_signal and not self.state.stopping:
            manager.wait()
            log.info("saved step %d, and stopped", step)
            manager.stop_if_requested()

    def _save(self) -> None:
        self.trainer.loss_logger.read()
        step, metrics, validation = self.state.step, self.state.metrics, self.validation
        monitor = validation.monitor if validation else None
        best = validation.ranking.best if validation else None
        info = CheckpointInfo(step, self.stage.index, finite(metrics), monitor, best)
        self.manager.save(info, self.trainer.evidence.for_checkpoint)

    def _must_save(self) -> bool:
        """These saves are never dropped: training waits for them."""
        step = self.state.step
        return (
            self.manager.must_save(step)
            or self.state.stopping
            or (self.validation is not None and step in self.validation.ranking)
            or step in self.stage.recipe.export.checkpoints
        )

    def _at_risk(self) -> str:
        live = self.manager.attempt.live
        safe = live[-1].step if live else 0
        return f"; {self.state.step - safe} steps since step {safe} are at risk"
