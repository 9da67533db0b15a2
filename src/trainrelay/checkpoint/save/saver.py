"""Saves in the background, one at a time and in order."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.distributed.planner import SavePlanner
from trainrelay.checkpoint.format.manifest import CheckpointInfo
from trainrelay.checkpoint.format.shard_file import is_plain
from trainrelay.checkpoint.io_threads import processor_seconds
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.save.snapshot import Snapshot, take_snapshot
from trainrelay.checkpoint.save.staging import StagingBuffers
from trainrelay.checkpoint.stateful import Stateful, modules_in
from trainrelay.process import events

log = logging.getLogger(__name__)

_LEAST_SECONDS = 0.04
_BYTES_A_SECOND = 200e6
# Background work takes the interpreter's lock, and a core that all of torch's threads wait for.
_BACKGROUND_WEIGHT = 2


class BackgroundSaver:
    def __init__(
        self,
        attempt: Attempt,
        objects: Mapping[str, Stateful],
        overlap: bool = False,
        replicated: Collection[str] = (),
    ) -> None:
        self._attempt, comm = attempt, attempt.comm
        modules = modules_in(objects).values()
        for module in modules:
            non_persistent.record_initial(module)
        self.cost = _estimate_cost(modules, comm.world_size)
        """Seconds that the last save took from training, by blocking it or by running beside it."""
        self._thread = ThreadPoolExecutor(1, "trainrelay-save")
        self._pending: Future[None] | None = None
        self._buffers = StagingBuffers(overlap)
        self._planner = SavePlanner(comm, replicated) if comm.world_size > 1 else None

    def save(
        self,
        info: CheckpointInfo,
        objects: Mapping[str, Stateful],
        fields: dict[str, Any],
        before_commit: Callable[[Snapshot], None],
        started: float,
    ) -> None:
        """Copy the state and return. No other save may be under way.

        `fields` go into the manifest. `before_commit` runs in the background, and may veto by
        raising. `started` is the `perf_counter` at which training paused for this save.
        """
        planner, attempt = self._planner, self._attempt
        snapshot = take_snapshot(objects, self._buffers, planner.assign if planner else None)
        blocked = time.perf_counter() - started

        def commit() -> None:
            spent_before = processor_seconds()
            self._buffers.finish_copy()
            attempt.comm.on_each_rank(lambda: before_commit(snapshot))
            copy = attempt.copy_for(info.step)
            shards, content = planner.pack(snapshot, copy) if planner else snapshot.pack(copy)
            attempt.commit(info, shards, fields | content)
            self.cost = blocked + _BACKGROUND_WEIGHT * (processor_seconds() - spent_before)
            log.debug("saved step %d", info.step)
            events.emit(events.CheckpointSaved(info.step))

        self._pending = self._thread.submit(commit)

    def is_busy(self) -> bool:
        """Whether a save is under way. Raises what a finished one raised."""
        if self._pending and self._pending.done():
            self.wait()
        return self._pending is not None

    def drain(self, seconds: float | None = None) -> None:
        """Give a save that is under way this long to end, whether it succeeds or fails."""
        if self._pending:
            wait([self._pending], seconds)

    def wait(self) -> None:
        """Raises what the save raised."""
        if self._pending:
            self.drain()
            pending, self._pending = self._pending, None
            pending.result()


def _estimate_cost(modules: Iterable[torch.nn.Module], ranks: int) -> float:
    """A guess, until a save has been timed. Adam keeps two more numbers for each that trains."""
    parameters = [each for module in modules for each in module.parameters()]
    size = sum(p.nbytes * (3 if p.requires_grad else 1) for p in parameters if is_plain(p))
    return _LEAST_SECONDS + size / ranks / _BYTES_A_SECOND
