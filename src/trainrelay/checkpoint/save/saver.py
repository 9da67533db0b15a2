"""Saves in the background, one at a time and in order."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.distributed.planner import SavePlanner
from trainrelay.checkpoint.format.manifest import CheckpointInfo
from trainrelay.checkpoint.format.shard_file import is_plain
from trainrelay.checkpoint.io_threads import processor_seconds
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.save import snapshot
from trainrelay.checkpoint.save.snapshot import Snapshot
from trainrelay.checkpoint.save.staging import StagingBuffers
from trainrelay.checkpoint.stateful import Stateful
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
        weights: str | None,
        overlap: bool = False,
        alike: Collection[str] = (),
    ) -> None:
        """`alike` names the objects that are the same on all ranks, if there are several."""
        self.attempt, self.objects = attempt, objects
        self.weights = weights
        """The object to export."""
        self.evidence: Callable[[], dict[str, Any] | None] = lambda: None
        """Is called before each snapshot. It gives the manifest's `evidence`, if there is any."""
        for each in objects.values():
            if isinstance(each, torch.nn.Module):
                non_persistent.record_initial(each)
        self.cost = _first_cost(objects, attempt.comm.world_size)
        """Seconds that the last save took from training, by blocking it or by running beside it."""
        self._thread = ThreadPoolExecutor(1, "trainrelay-save")
        self._pending: Future[None] | None = None
        self._buffers = StagingBuffers(overlap)
        self._dealer = SavePlanner(attempt.comm, alike) if attempt.comm.world_size > 1 else None

    def save(self, standing: CheckpointInfo, before: Callable[[Snapshot], None]) -> None:
        """Copy the state and return. `before` runs in the background, and may veto by raising."""
        self.wait()
        started, dealer = time.perf_counter(), self._dealer
        facts = {"weights": self.weights, "evidence": self.evidence()}
        taken = snapshot.take(self.objects, self._buffers, dealer.deal if dealer else None)
        blocked = time.perf_counter() - started
        self._pending = self._thread.submit(self._commit, standing, taken, facts, before, blocked)

    def busy(self) -> bool:
        """Whether a save is under way. Raises what a finished one raised."""
        if self._pending and self._pending.done():
            self.wait()
        return self._pending is not None

    def settle(self, seconds: float | None = None) -> None:
        """Give a save under way this long to end, well or not."""
        if self._pending:
            wait([self._pending], seconds)

    def wait(self) -> None:
        """Raises what the save raised."""
        if self._pending:
            self.settle()
            pending, self._pending = self._pending, None
            pending.result()

    def _commit(
        self,
        standing: CheckpointInfo,
        taken: Snapshot,
        facts: dict[str, Any],
        before: Callable[[Snapshot], None],
        blocked: float,
    ) -> None:
        started = processor_seconds()
        self._buffers.arrive()
        self.attempt.comm.on_each_rank(lambda: before(taken))
        pack = self._dealer.pack if self._dealer else Snapshot.pack
        shards, content = pack(taken, self.attempt.copy)
        self.attempt.commit(standing, shards, facts | content)
        self.cost = blocked + _BACKGROUND_WEIGHT * (processor_seconds() - started)
        log.debug("saved step %d", standing.step)
        events.emit(events.CheckpointSaved(standing.step))


def _first_cost(objects: Mapping[str, Stateful], ranks: int) -> float:
    """A guess, until a save has been timed. Adam keeps two more numbers for each that trains."""
    modules = [each for each in objects.values() if isinstance(each, torch.nn.Module)]
    parameters = [each for module in modules for each in module.parameters()]
    size = sum(p.nbytes * (3 if p.requires_grad else 1) for p in parameters if is_plain(p))
    return _LEAST_SECONDS + size / ranks / _BYTES_A_SECOND
