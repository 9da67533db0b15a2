"""What `train.function` is handed. docs/own-code.md describes it."""

import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch
from torch import nn

from trainrelay.build import build_seeded
from trainrelay.checkpoint import arguments
from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.format.shard_file import is_plain
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.checkpoint.metric_names import find_reported, is_validation
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import load_checkpoint, load_state
from trainrelay.checkpoint.stateful import Stateful, check_stateful, select, unwrapped
from trainrelay.errors import StateError, UsageError
from trainrelay.process import child, events
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility import seeding
from trainrelay.training.callbacks.loggers import MetricLogger
from trainrelay.training.custom_loop.folder import FolderState

FOLDER, RETURNED, MODEL = "folder", "returned", "run.model"
"""The names of trainrelay's own objects in a function's checkpoints."""

_PROGRESS_SECONDS = 0.2


class RunHandle:
    """Its steps count from 0. They are stored with `first_step`, where the stage began, added."""

    def __init__(
        self,
        builder: Builder,
        model: nn.Module,
        device: torch.device,
        folder: FolderState,
        manager: CheckpointManager,
        curves: MetricLogger,
        monitor: Mapping[str, str] | None,
        first_step: int,
    ) -> None:
        self.model, self.device = model, device
        self.seed, self.attempt = builder.recipe.seed, manager.attempt.number
        self.train_data = build_seeded(builder, "data", "train")
        self.val_data = build_seeded(builder, "data", "val")
        self.folder: Path = folder.path
        self.weights_only = builder.recipe.checkpoint.weights_only
        self._stage, self._folder, self._manager = builder.stage, folder, manager
        self._curves, self._monitor, self._first_step = curves, monitor, first_step
        self._unrestored: dict[str, Any] | None = None
        """The state of the function's objects in the resumed checkpoint, until it restores them."""
        self._has_checkpointer, self._logged_step, self._shown_at = False, 0, 0.0
        self._validated: dict[int, dict[str, float]] = {}
        """The validation metrics that were logged last, under their step."""
        self._after_save: Callable[[], None] = lambda: None
        """Lets `trainrelay check` stop the function after a number of saves."""
        manager.track({FOLDER: folder}, None, curves.flush)

    @property
    def step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return (self._manager.newest_step or self._first_step) - self._first_step

    def checkpointer(self, objects: Mapping[str, Stateful]) -> "BoundCheckpointer":
        """Saves and restores `objects` in this run, along with the folder."""
        if self._has_checkpointer:
            raise UsageError("a run has one checkpointer; give it all the objects")
        for name, stateful in objects.items():
            if not isinstance(name, str) or ":" in name or name in (FOLDER, RETURNED, MODEL):
                raise UsageError(f"{name!r} cannot name an object here; choose another name")
            check_stateful(name, stateful)
        self._has_checkpointer = True
        weights = next((k for k, each in objects.items() if unwrapped(each) is self.model), None)
        self._manager.track({**objects, FOLDER: self._folder}, weights, self._curves.flush)
        return BoundCheckpointer(self, dict(objects))

    def log(self, step: int, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add points to the run's curves. The one named `loss` is shown as progress."""
        child.heartbeat()
        child.step = stored = self._first_step + int(step)
        values = arguments.parse_metrics(metrics)
        self._curves.add(stored, values)
        self._logged_step = max(self._logged_step, int(step))
        if validated := {name: each for name, each in values.items() if is_validation(name)}:
            self._validated = {int(step): self._validated.get(int(step), {}) | validated}
        if "loss" in values and time.monotonic() - self._shown_at > _PROGRESS_SECONDS:
            self._shown_at = time.monotonic()
            name, loss = self._stage.name, values["loss"]
            events.emit(events.TrainProgress(name, self.attempt, stored, None, loss, False))

    def save_is_due(
        self,
        step: int,
        epoch: int | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> bool:
        """By `checkpoint.every`, to stop, or because `metrics` are the best so far.

        `epoch` counts epochs, if `step` has ended one.
        """
        child.heartbeat()
        manager, info = self._manager, self._info(step, metrics)
        child.step, manager.defers_stop = info.step, True
        if int(step) >= max(1, self.step) and manager.is_best(info):
            return True
        if int(step) <= self.step:
            manager.stop_if_requested()
            return False
        return manager.must_save(info.step) or manager.is_due(info.step, epoch)

    def commit(self, step: int, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Copy the folder, and the checkpointer's objects. They are stored in the background."""
        if int(step) == self.step and not metrics:
            raise self._out_of_order(step)
        self._save(step, metrics)

    def _save(self, step: int, metrics: Mapping[str, SupportsFloat] | None) -> None:
        if self._unrestored:
            raise StateError(
                f"the checkpoint at step {self.step} holds {', '.join(self._unrestored)}, which "
                "train.function did not restore; call the checkpointer's restore() first"
            )
        self.log(step, metrics or {})
        if int(step) < max(1, self.step):
            raise self._out_of_order(int(step))
        manager = self._manager
        if info := manager.rank(self._info(step, metrics)):
            # Only the function can read its own files, so its best comes with the model's weights.
            needs_model = info.best == info.step and manager.weights is None
            extra = {MODEL: self.model} if needs_model and _can_be_saved(self.model) else {}
            manager.save(info, extra=extra)
        self._after_save()
        manager.stop_if_requested()

    def _info(self, step: int, metrics: Mapping[str, SupportsFloat] | None) -> CheckpointInfo:
        logged = self._validated.get(int(step), {})
        values = logged if metrics is None else arguments.parse_metrics(metrics)
        if self._monitor and (name := find_reported(self._monitor["metric"], values)):
            values = {**values, self._monitor["metric"]: values[name]}
        stored = self._first_step + int(step)
        return CheckpointInfo(stored, self._stage.index, finite(values), self._monitor, None)

    def _out_of_order(self, step: int) -> UsageError:
        return UsageError(f"cannot save step {step}: steps must rise, from {self.step + 1} on")


class BoundCheckpointer:
    """The methods of `trainrelay.Checkpointer`, on the attempt that the flow has claimed."""

    def __init__(self, handle: RunHandle, objects: dict[str, Stateful]) -> None:
        self._handle, self._objects, self._manager = handle, objects, handle._manager
        self.run_id = self._manager.attempt.run.run_id

    def restore(self, only: Collection[str] | None = None) -> int:
        handle, objects = self._handle, select(self._objects, only)
        if (state := handle._unrestored) is not None:
            wanted = {key: state[key] for key in state if only is None or key in objects}
            load_state(objects, wanted, handle.step)
            handle._unrestored = None
        elif handle.step:
            self.load("latest", only)
        return handle.step

    def load(self, which: str | int = "best", only: Collection[str] | None = None) -> int:
        self.wait()
        objects = select(self._objects, only)
        run, first = self._manager.attempt.run, self._handle._first_step
        checkpoint = read_history(run).choose(which + first if isinstance(which, int) else which)
        if checkpoint.stage != self._manager.stage:
            raise UsageError(f"this stage has no checkpoint to load as {which}")
        load_checkpoint(run.files, checkpoint, objects)
        return checkpoint.step - first

    def reseed(self, step: int) -> None:
        child.heartbeat()
        seeding.reseed(self._handle.seed, "step", self._handle._first_step + step)

    def save(self, step: int, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        self._handle._save(step, metrics)

    def wait(self) -> None:
        self._manager.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The flow waits, verifies and writes the run's status."""


def _can_be_saved(model: nn.Module) -> bool:
    """A function that trains a model of its own may have done anything to this one."""
    values = model.state_dict().values()
    return all(is_plain(each) for each in values if isinstance(each, torch.Tensor))
