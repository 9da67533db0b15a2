"""trainrelay's checkpoints for a hand-written training loop."""

import logging
import time
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, SupportsFloat

import pydantic
import torch

from trainrelay import telemetry
from trainrelay.checkpoint import manual
from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.metric_names import is_loss, misspelling
from trainrelay.checkpoint.protocol import policy, records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import load_state, read_state
from trainrelay.checkpoint.save.finite_check import FiniteCheck
from trainrelay.checkpoint.save.saver import BackgroundSaver
from trainrelay.checkpoint.save.snapshot import Snapshot
from trainrelay.checkpoint.stateful import Stateful
from trainrelay.errors import UsageError, suggestion
from trainrelay.recipe.schema import CheckpointConfig, KeepConfig
from trainrelay.reproducibility import seeding
from trainrelay.reproducibility.mkl import warm_up_mkl
from trainrelay.store.base import Point, Run, check_label
from trainrelay.store.folder import FolderStore
from trainrelay.store.lookup import default_store
from trainrelay.store.outage_retry import OutageRetry, with_retry
from trainrelay.store.status import mark_running, record_own_outcome

log = logging.getLogger(__name__)


class Checkpointer:
    """Saves and restores `objects`, each of which has `state_dict` and `load_state_dict`.

    The same `name` and `id` continue the same run. It is kept in MLflow, as a recipe's run is, or
    in the plain `folder`. `monitor` names the metric that ranks checkpoints, in the direction of
    `mode`, which only a loss, an error or a distance can do without. `keep` takes `last`, `best`
    and `every`, and `overlap` is as in a recipe.
    """

    def __init__(
        self,
        name: str,
        objects: Mapping[str, Stateful],
        *,
        id: str | None = None,
        seed: int = 0,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        keep: Mapping[str, int] | None = None,
        folder: str | Path | None = None,
        overlap: bool = False,
    ) -> None:
        warm_up_mkl()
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
        self._objects, self._seed, self._overlap = dict(objects), seed, overlap
        self._monitor = _monitored(monitor, mode)
        self._keep = _retention(keep or {})
        self._saver: BackgroundSaver | None = None
        telemetry.turn_off()
        store = FolderStore(Path(folder).expanduser().resolve()) if folder else default_store()
        self._run: Run = with_retry(store.open(name, id), OutageRetry(CheckpointConfig().outage))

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
        attempt = Attempt(self._run, records.claim(self._run), self._keep, self._unranked_best)
        wanted = None if only is None else objects
        state = attempt.resume(lambda each: read_state(self._run.files, each, wanted, objects))
        if self._monitor:
            attempt.rank_by(self._monitor)
        step = attempt.live[-1].step if attempt.live else 0
        if state is not None:
            load_state(objects, state, step)
        modules = [key for key, each in self._objects.items() if isinstance(each, torch.nn.Module)]
        weights = next((key for key in ("ema", "model", *modules) if key in modules), None)
        self._soundness = FiniteCheck({key: self._objects[key] for key in modules})
        stored: Any = self._run.logged()
        self._logged: ChainMap[str, int] = ChainMap({}, stored)
        mark_running(self._run)
        self._saver = BackgroundSaver(attempt, self._objects, weights, self._overlap)
        return step

    def load(self, which: str | int = "best", only: Collection[str] | None = None) -> int:
        """Load `best`, `latest` or a step into the objects, without taking over the run."""
        objects = self._chosen(only)
        self.wait()
        history = read_history(self._run)
        if which == "best" and self._monitor and history.live:
            self._check_measured(history.live)
            if history.live[-1].monitor != self._monitor:
                ranked = policy.ranked([replace(c, monitor=self._monitor) for c in history.live])
                which = ranked[0].step if ranked else "latest"
        checkpoint = history.choose(which)
        load_state(objects, read_state(self._run.files, checkpoint, objects), checkpoint.step)
        return checkpoint.step

    def reseed(self, step: int) -> None:
        """Seed Python, NumPy and torch for `step`. Call it before drawing the step's batch."""
        seeding.reseed(self._seed, "step", step)

    def save(self, step: int, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Copy the state after `step` finished steps. It is stored in the background.

        The newest step may be saved again, to add metrics to it or to replace its state.
        """
        if self._saver is None:
            raise UsageError("call restore() before save(), also in a new run")
        step, values = manual.whole_step(step), manual.numbers(metrics)
        attempt = self._saver.attempt
        self._saver.wait()
        newest = attempt.live[-1].step if attempt.live else -1
        if step < newest:
            raise UsageError(f"cannot save step {step} after step {newest}: steps must rise")
        standing = CheckpointInfo(step, 0, finite(values), self._monitor, None)
        new = [name for name in values if step > self._logged.get(name, -1)]
        points = [Point(name, values[name], step, time.time()) for name in new]

        def before(snapshot: Snapshot) -> None:
            self._soundness.check(snapshot, step)
            self._run.log(points)
            self._logged.update(dict.fromkeys(new, step))
            if step == newest:
                attempt.repeat_copy()

        mistake = self._misspelt(values, attempt.contenders)
        if ranked := manual.ranked(attempt, self._objects, standing):
            self._saver.save(ranked, before)
        if mistake:
            self._saver.wait()
            raise UsageError(f"{mistake}. Step {step} is saved, and cannot be ranked")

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
                self._check_measured(attempt.live)
                if self._monitor and not policy.ranked(attempt.live):
                    metric = self._monitor["metric"]
                    log.warning("no save had a finite %s, so the best is the latest", metric)
        except BaseException as failure:
            error = failure
            raise
        finally:
            record_own_outcome(
                self._run, error, lambda run: records.check_newest(run, attempt.number)
            )

    def _misspelt(self, names: Collection[str], earlier: Sequence[CheckpointInfo]) -> str | None:
        """A loop may measure the monitored metric only now and then, so only a near miss counts."""
        if self._monitor is None or (metric := self._monitor["metric"]) in names:
            return None
        beside = {name for each in earlier if metric in each.metrics for name in each.metrics}
        name = misspelling(metric, set(names) - beside)
        return name and f"monitor is {metric}, but save() was given {name}; spell them alike"

    def _unmeasured(self, checkpoints: Sequence[CheckpointInfo]) -> list[str]:
        """The metrics that `checkpoints` have, if the monitored one is not among them."""
        names = sorted({name for each in checkpoints for name in each.metrics})
        return names if self._monitor and self._monitor["metric"] not in names else []

    def _unranked_best(self, checkpoints: Sequence[CheckpointInfo]) -> set[int]:
        """Until the monitored metric has been seen, any other may be the one that was meant."""
        steps: set[int] = set()
        for name in self._unmeasured(checkpoints):
            monitor = {**(self._monitor or {}), "metric": name}
            ranked = policy.ranked([replace(each, monitor=monitor) for each in checkpoints])
            steps.update(each.step for each in ranked[:1])
        return steps

    def _check_measured(self, checkpoints: Sequence[CheckpointInfo]) -> None:
        if self._monitor and (names := self._unmeasured(checkpoints)):
            metric = self._monitor["metric"]
            raise UsageError(
                f"monitor is {metric}, which no checkpoint was saved with, so none is the best"
                f"{suggestion(metric, names)}"
            )

    def _chosen(self, only: Collection[str] | None) -> dict[str, Stateful]:
        names = [only] if isinstance(only, str) else self._objects if only is None else only
        for name in names:
            if name not in self._objects:
                raise UsageError(f"no object {name}{suggestion(name, self._objects)}")
        return {name: self._objects[name] for name in names}


def _monitored(metric: str | None, mode: str | None) -> dict[str, str] | None:
    if mode not in ("min", "max", None):
        raise UsageError(f"mode should be min or max, not {mode!r}")
    if not metric:
        return None
    if not isinstance(metric, str):
        raise UsageError(f"monitor should be the name of one metric, not {metric!r}")
    if mode is None and not is_loss(metric):
        raise UsageError(
            f'monitor="{metric}" needs a mode: pass mode="max" if a higher {metric} is better, '
            'or mode="min" if a lower one is'
        )
    return {"metric": metric, "mode": mode or "min"}


def _retention(keep: Mapping[str, int]) -> KeepConfig:
    try:
        return KeepConfig.model_validate(keep)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, ("keep", *problem["loc"])))
        raise UsageError(f"{where}: {problem['msg']}; keep takes last, best and every") from None
