"""Restores and saves one stage. The loop, `train.function` and `Checkpointer` all go through it."""

import logging
import signal
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.format.manifest import Checkpoint, CheckpointInfo
from trainrelay.checkpoint.format.shard_file import is_plain
from trainrelay.checkpoint.io_threads import BackgroundThread, processor_seconds
from trainrelay.checkpoint.multi_rank import SavePlanner
from trainrelay.checkpoint.protocol import policy
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.restore import read_state
from trainrelay.checkpoint.save.repeated import merge_repeated_save
from trainrelay.checkpoint.save.snapshot import FiniteCheck, Snapshot, take_snapshot
from trainrelay.checkpoint.save.staging import StagingBuffers
from trainrelay.checkpoint.stateful import Stateful, modules_in, select
from trainrelay.errors import Interrupted
from trainrelay.process import events
from trainrelay.recipe.schema import CheckpointConfig
from trainrelay.store.outage_retry import OutageRetry

log = logging.getLogger(__name__)

# Prefect and most schedulers follow SIGTERM with SIGKILL after 30 s.
_OUTAGE_SECONDS_WHEN_STOPPING = 10
# A guess at the cost of a save, until one has been timed.
_LEAST_SECONDS, _BYTES_A_SECOND = 0.04, 200e6
# Background work takes the interpreter's lock, and a core that all of torch's threads wait for.
_BACKGROUND_WEIGHT = 2


class CheckpointManager:
    """Call `resume` once, `track` before the first `save`, and `wait` after the last.

    Steps count over all the stages of the run.
    """

    def __init__(
        self, attempt: Attempt, stage: int, config: CheckpointConfig, outage_retry: OutageRetry
    ) -> None:
        self.attempt, self.stage, self.config = attempt, stage, config
        self.outage_retry = outage_retry
        self.newest_step: int | None = None
        self.best: CheckpointInfo | None = None
        """Both are of this stage, and count a save that is still under way."""
        self.stop_signal: int | None = None
        self.defers_stop = False
        """Set by a caller that looks for `stop_signal`. Until then, a signal raises at once."""
        self._background = BackgroundThread()

    def has_checkpoint(self) -> bool:
        """Ask before `resume`, to build the objects that it is to read into."""
        return self.attempt.has_checkpoint(self.stage)

    def resume(
        self, into: Mapping[str, Stateful] | None = None, only: Collection[str] | None = None
    ) -> dict[str, Any] | None:
        """The state of the stage's newest intact checkpoint, for `load_state`, or None.

        The weights of the modules in `into` are overwritten, even by a damaged checkpoint.
        """
        attempt = self.attempt

        def read(checkpoint: Checkpoint) -> dict[str, Any] | None:
            if checkpoint.stage < self.stage:
                return None
            return read_state(attempt.run.files, checkpoint, only, into, attempt.comm)

        state = attempt.resume(read)
        if own := [each for each in attempt.live if each.stage >= self.stage]:
            self.newest_step, self.best = own[-1].step, policy.best(own)
        return state

    def track(
        self,
        objects: Mapping[str, Stateful],
        weights: str | None,
        flush_curves: Callable[[], None] = lambda: None,
        finite: Collection[str] | None = None,
        replicated: Collection[str] = (),
    ) -> None:
        """From now on checkpoints hold `objects`, of which `weights` names the one to export.

        `finite` names the modules that must hold no NaN or infinity, by default all of them.
        `replicated` names the objects that are the same on all ranks.
        """
        self.wait()
        self.objects, self.weights, self._flush_curves = objects, weights, flush_curves
        modules, comm = modules_in(objects), self.attempt.comm
        for module in modules.values():
            non_persistent.record_initial(module)
        self._finite_check = FiniteCheck(modules if finite is None else select(modules, finite))
        self._buffers = StagingBuffers(self.config.overlap)
        self._planner = SavePlanner(comm, replicated) if comm.world_size > 1 else None
        # Adam keeps two more numbers for each that trains.
        parameters = [p for module in modules.values() for p in module.parameters() if is_plain(p)]
        size = sum(p.nbytes * (3 if p.requires_grad else 1) for p in parameters)
        self.save_cost = _LEAST_SECONDS + size / comm.world_size / _BYTES_A_SECOND
        """Seconds that the last save took from training, by blocking it or by running beside it."""
        self._saved_at = time.monotonic()

    def must_save(self, step: int) -> bool:
        """Whether training is to stop, or `keep.every` keeps this step. Training waits for it."""
        return bool(self.stop_signal) or policy.is_permanent(self.config.keep, step)

    def is_due(self, step: int, finished_epoch: int | None) -> bool:
        """Whether `checkpoint.every` asks for a save. During an outage it asks for none."""
        cadence, background = self.config.every, self._background
        if policy.period_ends(cadence, step, finished_epoch):
            while background.is_busy() and not self.outage_retry.waiting:
                background.drain(0.05)
            return not background.is_busy()
        elapsed = time.monotonic() - self._saved_at
        return not background.is_busy() and policy.time_is_up(cadence, elapsed, self.save_cost)

    def is_best(self, info: CheckpointInfo) -> bool:
        return policy.best([self.best, info] if self.best else [info]) is info

    def rank(self, info: CheckpointInfo) -> CheckpointInfo | None:
        """`info` with the best step filled in, or None if that very checkpoint is stored."""
        self.wait()
        attempt = self.attempt
        if attempt.live and attempt.live[-1].step == info.step:
            if (merged := merge_repeated_save(attempt, self.objects, info)) is None:
                return None
            info = merged
        best = policy.best([*(each for each in attempt.candidates if each.step < info.step), info])
        return replace(info, best=best.step if best else None)

    def save(
        self,
        info: CheckpointInfo,
        evidence: Callable[[], dict[str, Any] | None] = lambda: None,
        extra: Mapping[str, Stateful] | None = None,
    ) -> None:
        """Copy the state, with that of `extra`, and commit it in the background.

        `evidence` gives the manifest's key of that name. Its time counts as the save's.
        """
        self.wait()
        started, planner = time.perf_counter(), self._planner
        fields = {"weights": self.weights, "evidence": evidence()}
        objects = {**self.objects, **(extra or {})}
        snapshot = take_snapshot(objects, self._buffers, planner.assign if planner else None)
        self._background.submit(self._commit, info, snapshot, fields, time.perf_counter() - started)
        self.newest_step, self._saved_at = info.step, time.monotonic()
        if self.is_best(info):
            self.best = info

    def wait(self) -> None:
        """Return once every save is committed. Raises what a save raised."""
        self._background.wait()

    def drain(self) -> None:
        """Let a save that is under way end, and raise nothing. For use after another error."""
        self._background.drain()

    def catch_stop_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.request_stop)

    def request_stop(self, number: int, _frame: object = None) -> None:
        self.stop_signal = number
        self.outage_retry.seconds = min(self.outage_retry.seconds, _OUTAGE_SECONDS_WHEN_STOPPING)
        if not self.defers_stop:
            raise Interrupted(number)

    def stop_if_requested(self) -> None:
        if self.stop_signal:
            self.wait()
            raise Interrupted(self.stop_signal)

    def _commit(
        self, info: CheckpointInfo, snapshot: Snapshot, fields: dict[str, Any], blocked: float
    ) -> None:
        attempt, planner, started = self.attempt, self._planner, processor_seconds()
        self._buffers.finish_copy()
        attempt.comm.on_each_rank(lambda: self._finite_check.check(snapshot, info.step))
        # Otherwise a kill would leave a gap in the curves, before the step that is resumed.
        attempt.comm.on_each_rank(lambda: self.outage_retry(self._flush_curves))
        copy = attempt.copy_for(info.step)
        shards, content = planner.pack(snapshot, copy) if planner else snapshot.pack(copy)
        attempt.commit(info, shards, fields | content)
        self.save_cost = blocked + _BACKGROUND_WEIGHT * (processor_seconds() - started)
        log.debug("saved step %d", info.step)
        events.emit(events.CheckpointSaved(info.step))
