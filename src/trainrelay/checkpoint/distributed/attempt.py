"""An attempt by several ranks. Each stores and reads its part, and the lead does all the rest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from trainrelay.checkpoint.format.manifest import Checkpoint, CheckpointInfo, Shard
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.attempt import Attempt, Needed
from trainrelay.checkpoint.protocol.history import find_damage
from trainrelay.distributed.communicator import Communicator
from trainrelay.errors import Damaged
from trainrelay.recipe.schema import KeepConfig
from trainrelay.store.base import Parts, Run

T = TypeVar("T")


class DistributedAttempt(Attempt):
    """`comm` is for it alone, because it is used beside the training thread."""

    def __init__(
        self, run: Run, number: int, keep: KeepConfig, needed: Needed, comm: Communicator
    ) -> None:
        super().__init__(run, number, keep, needed)
        self.comm = comm
        self._dropped: list[int] = []

    def resume(self, read: Callable[[Checkpoint], T]) -> T | None:
        restored = None

        def task(checkpoint: Checkpoint) -> None:
            nonlocal restored
            restored = None  # what this rank read of one that another found damaged
            restored = self.comm.on_each_rank(lambda: read(checkpoint))

        def lead() -> list[Checkpoint]:
            Attempt.resume(self, lambda checkpoint: task(self.comm.broadcast(checkpoint)))
            return self.live

        self._mirror(self._conducted(lead, task), ())
        return restored

    def commit(
        self, standing: CheckpointInfo, shards: Sequence[tuple[str, Parts]], content: dict[str, Any]
    ) -> Checkpoint:
        parts = self.comm.gather((self.comm.on_each_rank(lambda: self._store(shards)), content))

        def lead() -> tuple[Checkpoint, list[int]]:
            self._dropped = []
            return self._seal(standing, *merged(parts)), self._dropped

        checkpoint, dropped = self.comm.on_rank_zero(lead)
        if not self.comm.is_rank_zero:
            self._commits += 1
        self._mirror([checkpoint], dropped)
        return checkpoint

    def finish(self) -> records.StageResult:
        return self._conducted(super().finish, self._verify)

    def _conducted(self, lead: Callable[[], T], task: Callable[[Checkpoint], Any]) -> T:
        """The result of `lead`. Meanwhile the others do `task` with each checkpoint it shares."""

        def conduct() -> T:
            try:
                return lead()
            finally:
                self.comm.broadcast(None)

        def follow() -> Any:
            failures: list[Exception] = []
            while checkpoint := self.comm.broadcast(None):
                try:
                    task(checkpoint)
                except Exception as error:  # the lead has heard of it, and decides what comes next
                    failures += [] if isinstance(error, Damaged) else [error]
            if failures:
                raise failures[0]

        return self.comm.broadcast(
            self.comm.on_each_rank(conduct if self.comm.is_rank_zero else follow)
        )

    def _damage_in(self, checkpoint: Checkpoint) -> str | None:
        return self._verify(self.comm.broadcast(checkpoint))

    def _verify(self, checkpoint: Checkpoint) -> str | None:
        own = replace(checkpoint, shards=checkpoint.shards[self.comm.rank :: self.comm.world_size])
        damage = self.comm.on_each_rank(lambda: find_damage(self.run.files, own))
        return next(filter(None, self.comm.all_gather(damage)), None)

    def _drop(self, checkpoint: Checkpoint) -> None:
        super()._drop(checkpoint)
        self._dropped.append(checkpoint.step)

    def _mirror(self, added: Sequence[Checkpoint], dropped: Sequence[int]) -> None:
        """The others must know which files are in use, so that they never write one again."""
        if self.comm.is_rank_zero:
            return
        for each in added:
            self._add(each)
        for each in [each for each in self.live if each.step in dropped]:
            self._drop(each)
        self.contenders, self._unused, self._dropped = [], set(), []


def merged(parts: list[tuple[list[Shard], dict[str, Any]]]) -> tuple[list[Shard], dict[str, Any]]:
    """The shards and the content of one manifest. docs/checkpoints.md has the format."""
    (shards, content), *others = parts
    ranks = {}
    for rank, (written, theirs) in enumerate(others, 1):
        own = theirs["own"]
        for entry in (*theirs["tensors"].values(), *own["tensors"].values()):
            for piece in entry["pieces"]:
                piece["shard"] += len(shards)
        for name, entry in theirs["tensors"].items():
            known = content["tensors"].setdefault(name, entry | {"pieces": []})
            known["pieces"] += entry["pieces"]
        if any(own.values()):
            ranks[str(rank)] = own
        shards = shards + written
    return shards, content | {"processes": len(parts), "ranks": ranks}
