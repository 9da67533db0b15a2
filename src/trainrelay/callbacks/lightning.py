"""Commits Lightning's checkpoints to the run."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from trainrelay.process import child
from trainrelay.training.function.handle import Run

__all__ = ["Commit"]


class Commit(Checkpoint):
    """Saves at the recipe's cadence, and logs Lightning's metrics.

    Pass `checkpoint` to `Trainer.fit` as `ckpt_path`.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._file = run, run.folder / "last.ckpt"
        self._step = run.step

    @property
    def checkpoint(self) -> Path | None:
        """The file to resume from, if there is one."""
        return self._file if self._file.exists() else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step < self._run.step:
            raise ValueError(
                f"the run is at step {self._run.step}, but Lightning starts at step "
                f"{trainer.global_step}; pass ckpt_path=commit.checkpoint to fit()"
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        child.beat()
        step = trainer.global_step
        if step == self._step:  # gradients are being accumulated, and no checkpoint holds them
            return
        self._step = step
        if step % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self._log(trainer)
        # An epoch's last step is saved after its validation.
        if not trainer.is_last_batch or trainer.received_sigterm:
            self._save_if_due(trainer, None)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        child.beat()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer)
        self._save_if_due(trainer, trainer.current_epoch + 1)

    def _log(self, trainer: Trainer) -> None:
        self._run.log(trainer.global_step, trainer.callback_metrics)

    def _save_if_due(self, trainer: Trainer, epoch: int | None) -> None:
        if self._run.save_is_due(trainer.global_step, epoch):
            trainer.save_checkpoint(self._file)
            self._run.commit(trainer.global_step)
