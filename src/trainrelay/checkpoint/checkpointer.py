"""trainrelay's checkpoints for a hand-written training loop."""

import logging
import time
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat

from trainrelay import telemetry
from trainrelay.checkpoint import arguments
from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.checkpoint.metric_names import find_misspelling
from trainrelay.checkpoint.protocol import freeing, policy, records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import load_checkpoint, load_state
from trainrelay.checkpoint.stateful import Stateful, check_stateful, modules_in, select
from trainrelay.errors import UsageError, suggestion
from trainrelay.recipe.schema import CheckpointConfig
from trainrelay.reproducibility import seeding
from trainrelay.reproducibility.mkl import warm_up_mkl
from trainrelay.store.base import Point, Run, check_label
from trainrelay.store.folder import FolderStore
from trainrelay.store.lookup import default_store
from trainrelay.store.outage_retry import OutageRetry, with_retry, without_retry
from trainrelay.store.status import RunOutcome, mark_running, record_outcome, record_own_outcome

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
            check_stateful(key, stateful)
            if not isinstance(key, str) or ":" in key:
                raise UsageError(f"{key!r} cannot name an object; use text without a colon")
        self._objects, self._seed = dict(objects), seed
        self._monitor = arguments.parse_monitor(monitor, mode)
        retention = arguments.parse_keep(keep or {})
        self._config = CheckpointConfig(keep=retention, overlap=bool(overlap))
        self._manager: CheckpointManager | None = None
        self._outage_retry = OutageRetry(self._config.outage)
        telemetry.turn_off()
        store = FolderStore(Path(folder).expanduser().resolve()) if folder else default_store()
        self._run: Run = with_retry(store.open(name, id), self._outage_retry)
        self.run_id = self._run.run_id

    def restore(self, only: Collection[str] | None = None) -> int:
        """Take over the run, load its newest intact checkpoint, and return the step to go on from.

        With `only`, the other objects stay as they are.
        """
        objects = select(self._objects, only)
        self.wait()
        self._manager = None  # After a restore that fails, nothing may be saved.
        run, config = self._run, self._config
        self._check_not_freed()
        attempt = Attempt(run, records.claim(run), config.keep, self._best_by_other_metrics)
        manager = CheckpointManager(attempt, 0, config, self._outage_retry)
        state = manager.resume(objects, None if only is None else objects)
        if self._monitor:
            attempt.rank_by(self._monitor)
        step = manager.newest_step or 0
        if state is not None:
            load_state(objects, state, step)
        modules = modules_in(self._objects)
        weights = next((key for key in ("ema", "model", *modules) if key in modules), None)
        manager.track(self._objects, weights, self._flush_curves)
        stored: Any = run.logged()
        self._logged: ChainMap[str, int] = ChainMap({}, stored)
        mark_running(run)
        if freeing.RUN in freeing.veto(run):  # `prune` took the finished run just now
            record_outcome(run, RunOutcome("finished"))
            self._check_not_freed()
        self._manager = manager
        return step

    def load(self, which: str | int = "best", only: Collection[str] | None = None) -> int:
        """Load `best`, `latest` or a step into the objects, without taking over the run."""
        objects = select(self._objects, only)
        self.wait()
        history = read_history(self._run)
        if which == "best" and self._monitor and history.live:
            self._check_measured(history.live)
            if history.live[-1].monitor != self._monitor:
                best = policy.best_by(self._monitor, history.live)
                which = best.step if best else "latest"
        checkpoint = history.choose(which)
        load_checkpoint(self._run.files, checkpoint, objects)
        return checkpoint.step

    def reseed(self, step: int) -> None:
        """Seed Python, NumPy and torch for `step`. Call it before drawing the step's batch."""
        seeding.reseed(self._seed, "step", step)

    def save(self, step: int, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Copy the state after `step` finished steps. It is stored in the background.

        The newest step may be saved again, to add metrics to it or to replace its state.
        """
        if self._manager is None:
            raise UsageError("call restore() before save(), also in a new run")
        step, values = arguments.parse_step(step), arguments.parse_metrics(metrics)
        self.wait()
        attempt = self._manager.attempt
        if attempt.live and step < (newest := attempt.live[-1].step):
            raise UsageError(f"cannot save step {step} after step {newest}: steps must rise")
        new = [name for name in values if step > self._logged.get(name, -1)]
        self._points = [Point(name, values[name], step, time.time()) for name in new]
        mistake = self._misspelt(values, attempt.candidates)
        if info := self._manager.rank(CheckpointInfo(step, 0, finite(values), self._monitor, None)):
            self._manager.save(info)
        if mistake:
            self.wait()
            raise UsageError(f"{mistake}. Step {step} is saved, and cannot be ranked")

    def wait(self) -> None:
        """Return once every save is committed. Raises what a save raised."""
        if self._manager:
            self._manager.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Wait, verify the last and the best checkpoint, and write how the run ended."""
        if self._manager is None:
            return
        attempt = self._manager.attempt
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
            check_newest = partial(records.check_newest, attempt=attempt.number)
            record_own_outcome(self._run, error, check_newest)

    def _check_not_freed(self) -> None:
        if freeing.is_freed(self._run.info().records):
            raise freeing.Freed(f"run {self.run_id} was freed by `prune`; use another id")

    def _flush_curves(self) -> None:
        without_retry(self._run).log(self._points)
        self._logged.update({point.name: point.step for point in self._points})

    def _misspelt(self, names: Collection[str], earlier: Sequence[CheckpointInfo]) -> str | None:
        """A loop may measure the monitored metric only now and then, so only a near miss counts."""
        if self._monitor is None or (metric := self._monitor["metric"]) in names:
            return None
        beside = {name for each in earlier if metric in each.metrics for name in each.metrics}
        name = find_misspelling(metric, set(names) - beside)
        return name and f"monitor is {metric}, but save() was given {name}; spell them alike"

    def _unmeasured(self, checkpoints: Sequence[CheckpointInfo]) -> list[str]:
        """The metrics that `checkpoints` have, if the monitored one is not among them."""
        names = sorted({name for each in checkpoints for name in each.metrics})
        return names if self._monitor and self._monitor["metric"] not in names else []

    def _best_by_other_metrics(self, checkpoints: Sequence[CheckpointInfo]) -> set[int]:
        """Until the monitored metric has been seen, any other may be the one that was meant."""
        monitors = ({**(self._monitor or {}), "metric": m} for m in self._unmeasured(checkpoints))
        return {best.step for each in monitors if (best := policy.best_by(each, checkpoints))}

    def _check_measured(self, checkpoints: Sequence[CheckpointInfo]) -> None:
        if self._monitor and (names := self._unmeasured(checkpoints)):
            metric = self._monitor["metric"]
            raise UsageError(
                f"monitor is {metric}, which no checkpoint was saved with, so none is the best"
                f"{suggestion(metric, names)}"
            )
