"""What `train.function` is handed. docs/own-code.md describes it."""

import logging
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch
from torch import nn

from trainrelay.build import build_seeded
from trainrelay.checkpoint.manual import numbers
from trainrelay.checkpoint.metric_names import is_validation
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import load_state, read_state
from trainrelay.checkpoint.stateful import Stateful, unwrapped
from trainrelay.errors import StateError, UsageError, suggestion
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility import seeding
from trainrelay.training.custom_loop.folder import Folder
from trainrelay.training.custom_loop.saves import MODEL, Saves

log = logging.getLogger(__name__)

FOLDER, RETURNED = "folder", "returned"

_PROGRESS_SECONDS = 0.2


class RunHandle:
    """`restored` is the newest checkpoint's state without its folder, if there is a checkpoint."""

    def __init__(
        self,
        builder: Builder,
        model: nn.Module,
        device: torch.device,
        folder: Folder,
        saves: Saves,
        restored: dict[str, Any] | None,
    ) -> None:
        self.model, self.device = model, device
        self.seed, self.attempt = builder.recipe.seed, saves.attempt.number
        self.train_data = build_seeded(builder, "data", "train")
        self.val_data = build_seeded(builder, "data", "val")
        self.folder: Path = folder.path
        self.weights_only = builder.recipe.checkpoint.weights_only
        self._builder, self._folder, self._saves = builder, folder, saves
        self._restored, self._checkpointer = restored, False
        self._logged_step, self._shown_at = 0, 0.0
        self._validated: dict[int, dict[str, float]] = {}
        """The last figures of a validation that were logged, under their step."""
        saves.model = model
        saves.hold({FOLDER: folder}, None)

    @property
    def step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return self._saves.step

    def checkpointer(self, objects: Mapping[str, Stateful]) -> "BoundCheckpointer":
        """Saves and restores `objects` in this run, along with the folder."""
        if self._checkpointer:
            raise UsageError("a run has one checkpointer; give it all the objects")
        for name, stateful in objects.items():
            if not isinstance(name, str) or ":" in name or name in (FOLDER, RETURNED, MODEL):
                raise UsageError(f"{name!r} cannot name an object here; choose another name")
            if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
                raise UsageError(f"{name} cannot be saved: it lacks state_dict or load_state_dict")
        self._checkpointer = True
        weights = next((k for k, each in objects.items() if unwrapped(each) is self.model), None)
        self._saves.hold({**objects, FOLDER: self._folder}, weights)
        return BoundCheckpointer(self, dict(objects))

    def log(self, step: int, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add points to the run's curves. The one named `loss` is shown as progress."""
        child.heartbeat()
        child.step = stored = self._saves.first_step + int(step)
        values = numbers(metrics)
        self._saves.curves.add(stored, values)
        self._logged_step = max(self._logged_step, int(step))
        if validated := {name: each for name, each in values.items() if is_validation(name)}:
            self._validated = {int(step): self._validated.get(int(step), {}) | validated}
        if "loss" in values and time.monotonic() - self._shown_at > _PROGRESS_SECONDS:
            self._shown_at = time.monotonic()
            facts = {"stage": self._builder.stage.name, "attempt": self.attempt, "step": stored}
            facts |= {"total": None, "loss": values["loss"], "finished": False}
            log.debug("step %d", stored, extra={"progress": facts})

    def save_is_due(
        self,
        step: int,
        epoch: int | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> bool:
        """By `checkpoint.every`, to stop, or because `metrics` are the best so far.

        `epoch` counts epochs, if `step` has ended one.
        """
        child.step = self._saves.first_step + int(step)
        return self._saves.is_due(int(step), epoch, self._measured(step, metrics))

    def commit(self, step: int, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Copy the folder, and the checkpointer's objects. They are stored in the background."""
        if int(step) == self.step and not metrics:
            raise self._saves.out_of_order(step)
        self._save(step, metrics)

    def _save(self, step: int, metrics: Mapping[str, SupportsFloat] | None) -> None:
        if self._restored:
            raise StateError(
                f"the checkpoint at step {self.step} holds {', '.join(self._restored)}, which "
                "train.function did not restore; call the checkpointer's restore() first"
            )
        self.log(step, metrics or {})
        self._saves.save(int(step), self._measured(step, metrics))

    def _measured(self, step: int, metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
        return self._validated.get(int(step), {}) if metrics is None else numbers(metrics)


class BoundCheckpointer:
    """The methods of `trainrelay.Checkpointer`, on the attempt that the flow has claimed."""

    def __init__(self, run: RunHandle, objects: dict[str, Stateful]) -> None:
        self._run, self._saves, self._objects = run, run._saves, objects
        self.run_id = self._saves.attempt.run.run_id

    def restore(self, only: Collection[str] | None = None) -> int:
        objects, state = self._chosen(only), self._run._restored
        if state is not None:
            wanted = {key: state[key] for key in state if only is None or key in objects}
            load_state(objects, wanted, self._saves.step)
            self._run._restored = None
        elif self._saves.step:
            self.load("latest", only)
        return self._saves.step

    def load(self, which: str | int = "best", only: Collection[str] | None = None) -> int:
        self.wait()
        objects, run, first = self._chosen(only), self._saves.attempt.run, self._saves.first_step
        checkpoint = read_history(run).choose(which + first if isinstance(which, int) else which)
        if checkpoint.stage != self._saves.stage.index:
            raise UsageError(f"this stage has no checkpoint to load as {which}")
        load_state(objects, read_state(run.files, checkpoint, objects), checkpoint.step)
        return checkpoint.step - first

    def reseed(self, step: int) -> None:
        child.heartbeat()
        seeding.reseed(self._run.seed, "step", self._saves.first_step + step)

    def save(self, step: int, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        self._run._save(step, metrics)

    def wait(self) -> None:
        self._saves.saver.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The flow waits, verifies and writes the run's status."""

    def _chosen(self, only: Collection[str] | None) -> dict[str, Stateful]:
        names = [only] if isinstance(only, str) else self._objects if only is None else only
        for name in set(names) - self._objects.keys():
            raise UsageError(f"no object {name}{suggestion(name, self._objects)}")
        return {name: self._objects[name] for name in names}
