"""trainrelay's checkpoints for a hand-written training loop."""

import logging
import operator
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Literal, Self, SupportsFloat

import pydantic
import torch

from trainrelay import seeding, telemetry
from trainrelay.checkpoint import policy, records
from trainrelay.checkpoint.attempt import Attempt
from trainrelay.checkpoint.history import read_history
from trainrelay.checkpoint.manifest import Standing, finite
from trainrelay.checkpoint.restore import load_state, read_state
from trainrelay.checkpoint.saver import Saver
from trainrelay.checkpoint.snapshot import Snapshot, Stateful
from trainrelay.checkpoint.sound import Soundness
from trainrelay.errors import UsageError, suggestion
from trainrelay.recipe.schema import Checkpoint, Keep
from trainrelay.store.find import default_store
from trainrelay.store.folder import FolderStore
from trainrelay.store.interface import Point, Run, check_label
from trainrelay.store.patience import Patience, patient
from trainrelay.store.status import conclude, set_status

log = logging.getLogger(__name__)


class Checkpointer:
    """Saves and restores `objects`, each of which has `state_dict` and `load_state_dict`.

    The same `name` and `id` continue the same run. It is kept in MLflow, as a recipe's run is, or
    in the plain `folder`. `monitor` names the metric that ranks checkpoints, in the direction of
    `mode`. `keep` takes `last`, `best` and `every`, and `overlap` is as in a recipe.
    """

    def __init__(
        self,
        name: str,
        objects: Mapping[str, Stateful],
        *,
        id: str | None = None,
        seed: int = 0,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        keep: Mapping[str, int] | None = None,
        folder: str | Path | None = None,
        overlap: bool = False,
    ) -> None:
        id = name if id is None else id
        check_label("a name", name)
        check_label("an id", id)
        if not isinstance(objects, Mapping) or not objects:
            raise UsageError('objects should map names to what is saved, as {"model": model} does')
        for key, stateful in objects.items():
            if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
                raise UsageError(f"{key} cannot be saved: it lacks state_dict or load_state_dict")
            if not isinstance(key, str) or ":" in key:
                raise UsageError(f"{key!r} cannot name an object; use text without a colon")
        if mode not in ("min", "max"):
            raise UsageError(f"mode should be min or max, not {mode!r}")
        self._objects, self._seed, self._overlap = dict(objects), seed, overlap
        self._monitor: dict[str, str] | None = (
            {"metric": monitor, "mode": mode} if monitor else None
        )
        self._keep = _retention(keep or {})
        self._saver: Saver | None = None
        telemetry.turn_off()
        store = FolderStore(Path(folder).expanduser().resolve()) if folder else default_store()
        self._run: Run = patient(store.open(name, id), Patience(Checkpoint().outage))

    @property
    def run_id(self) -> str:
        return self._run.run_id

    def restore(self, only: Collection[str] | None = None) -> int:
        """Take over the run, load its newest intact checkpoint, and return the step to go on from.

        With `only`, the other objects stay as they are.
        """
        objects = self._chosen(only)
        self.wait()
        self._saver = None  # after a restore that fails, nothing may be saved
        attempt = Attempt(self._run, records.claim(self._run), self._keep)
        wanted = None if only is None else objects
        state = attempt.resume(lambda each: read_state(self._run.files, each, wanted, objects))
        step = attempt.live[-1].step if attempt.live else 0
        if state is not None:
            load_state(objects, state, step)
        modules = [key for key, each in self._objects.items() if isinstance(each, torch.nn.Module)]
        weights = next((key for key in ("ema", "model", *modules) if key in modules), None)
        self._soundness = Soundness({key: self._objects[key] for key in modules})
        self._restored, self._logged = step, self._run.logged()
        set_status(self._run, "running")
        self._saver = Saver(attempt, self._objects, weights, self._overlap)
        return step

    def load(self, which: str | int = "best", only: Collection[str] | None = None) -> int:
        """Load `best`, `latest` or a step into the objects, without taking over the run."""
        objects = self._chosen(only)
        self.wait()
        checkpoint = read_history(self._run).choose(which)
        load_state(objects, read_state(self._run.files, checkpoint, objects), checkpoint.step)
        return checkpoint.step

    def reseed(self, step: int) -> None:
        """Seed Python, NumPy and torch for `step`. Call it before drawing the step's batch."""
        seeding.reseed(self._seed, "step", step)

    def save(self, step: int, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Copy the state after `step` finished steps. It is stored in the background."""
        if self._saver is None:
            raise UsageError("call restore() before save(), also in a new run")
        if not hasattr(step, "__index__") or (step := operator.index(step)) < 0:
            raise UsageError(f"a step is a whole number from 0 on, not {step!r}")
        values = {str(name): _number(name, value) for name, value in (metrics or {}).items()}
        self._saver.wait()
        live = self._saver.attempt.contenders
        if live and step < live[-1].step:
            raise UsageError(f"cannot save step {step} after step {live[-1].step}: steps must rise")
        if live and step == live[-1].step:
            # A script that ends with a save comes here each time that it is run once more.
            if step != self._restored:
                log.warning("step %d is saved already, and stays as it is", step)
            return
        standing = Standing(step, 0, finite(values), self._monitor, None)
        best = policy.ranked([*live, standing])[:1]
        standing = replace(standing, best=best[0].step if best else None)
        new = [name for name in values if step > self._logged.get(name, -1)]
        points = [Point(name, values[name], step, time.time()) for name in new]

        def before(snapshot: Snapshot) -> None:
            self._soundness.check(snapshot, step)
            self._run.log(points)

        self._saver.save(standing, before)

    def wait(self) -> None:
        """Return once every save is committed. Raises what a save raised."""
        if self._saver:
            self._saver.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        """Wait, verify the last and the best checkpoint, and write how the run ended."""
        if self._saver is None:
            return
        attempt = self._saver.attempt
        try:
            self.wait()
            if error is None and attempt.live:
                attempt.finish()
                if self._monitor and not policy.ranked(attempt.live):
                    metric = self._monitor["metric"]
                    log.warning("no save had a finite %s, so the best is the latest", metric)
        except BaseException as failure:
            error = failure
            raise
        finally:
            conclude(self._run, error, lambda run: records.check_newest(run, attempt.number))

    def _chosen(self, only: Collection[str] | None) -> dict[str, Stateful]:
        names = [only] if isinstance(only, str) else self._objects if only is None else only
        for name in names:
            if name not in self._objects:
                raise UsageError(f"no object {name}{suggestion(name, self._objects)}")
        return {name: self._objects[name] for name in names}


def _retention(keep: Mapping[str, int]) -> Keep:
    try:
        return Keep.model_validate(keep)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, ("keep", *problem["loc"])))
        raise UsageError(f"{where}: {problem['msg']}; keep takes last, best and every") from None


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"the metric {name} is not one number: {error}") from None
