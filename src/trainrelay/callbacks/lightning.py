"""Commits Lightning's checkpoints to the run."""

import pickle
import re
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import Strategy

from trainrelay.checkpoint.metric_names import is_validation
from trainrelay.errors import StateError
from trainrelay.process import child
from trainrelay.training.custom_loop.handle import RunHandle

__all__ = ["Commit"]


class Commit(Checkpoint):
    """Saves at the recipe's cadence and after each best validation, and logs the metrics.

    Pass `checkpoint` to `Trainer.fit` as `ckpt_path`.
    """

    def __init__(self, run: RunHandle) -> None:
        self._run, self._file = run, run.folder / "last.ckpt"
        self._step = run.step
        self._validated: dict[int, dict[str, Any]] = {}
        """The metrics of the last validation, under its step."""

    @property
    def checkpoint(self) -> Path | None:
        """The file to resume from, if there is one."""
        return self._file if self._file.exists() else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # This is the last hook before Lightning reads `ckpt_path`.
        load = partial(self._load, trainer.strategy)
        trainer.strategy.load_checkpoint = load  # type: ignore[method-assign]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step < self._run.step:
            raise ValueError(
                f"the run is at step {self._run.step}, but Lightning starts at step "
                f"{trainer.global_step}; pass ckpt_path=commit.checkpoint to fit()"
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        child.heartbeat()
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
        child.heartbeat()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        # Lightning mixes the metrics of training in with them.
        metrics = trainer.callback_metrics
        own = {name: value for name, value in metrics.items() if is_validation(name)}
        self._validated = {trainer.global_step: own or dict(metrics)}
        if not trainer.is_last_batch:
            self._save_if_due(trainer, None)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer)
        self._save_if_due(trainer, trainer.current_epoch + 1)

    def _log(self, trainer: Trainer) -> None:
        self._run.log(trainer.global_step, trainer.callback_metrics)

    def _save_if_due(self, trainer: Trainer, epoch: int | None) -> None:
        metrics = self._validated.get(trainer.global_step, {})
        if self._run.save_is_due(trainer.global_step, epoch, metrics):
            trainer.save_checkpoint(self._file)
            self._run.commit(trainer.global_step, metrics)

    def _load(self, strategy: Strategy, path: Any, weights_only: bool | None = None) -> Any:
        """Whoever can write to the store can change the run's files, so the recipe decides."""
        load = partial(type(strategy).load_checkpoint, strategy, path)
        if not Path(path).resolve().is_relative_to(self._run.folder):
            return load(weights_only=weights_only)
        try:
            return load(weights_only=self._run.weights_only)
        except pickle.UnpicklingError as error:
            if not self._run.weights_only:
                raise
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise StateError(
                f"Lightning's {Path(path).name} holds {found[1] if found else 'an object'}, which "
                "could run code as it is loaded. If you trust everyone who can write to the store, "
                "resume with checkpoint.weights_only=false"
            ) from None
