"""One attempt's side of the protocol. docs/checkpoints.md gives the rules and their reasons."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

import xxhash

from trainrelay.checkpoint.format import manifest
from trainrelay.checkpoint.format.manifest import Checkpoint, CheckpointInfo, Position, Shard
from trainrelay.checkpoint.io_threads import in_threads, threads_for
from trainrelay.checkpoint.protocol import policy, records
from trainrelay.checkpoint.protocol.deletion import Deleter, delete_unused
from trainrelay.checkpoint.protocol.history import find_damage, read_history
from trainrelay.distributed.communicator import SINGLE_PROCESS
from trainrelay.errors import Damaged, TrainrelayError
from trainrelay.process import child
from trainrelay.recipe.schema import KeepConfig
from trainrelay.store.base import Content, Parts, Run

log = logging.getLogger(__name__)

T = TypeVar("T")
Needed = Callable[[Sequence[Checkpoint]], Collection[int]]


class Attempt:
    """Call `resume` once, `commit` any number of times, one at a time, and then `finish`."""

    def __init__(
        self, run: Run, number: int, keep: KeepConfig, needed: Needed = lambda _: ()
    ) -> None:
        self.run, self.number, self.keep = run, number, keep
        self.comm = SINGLE_PROCESS
        self.needed = needed
        """Gives the steps to keep beyond the policy."""
        self.live: list[Checkpoint] = []
        self.contenders: list[Checkpoint] = []
        """Those of `live` that retention must still look at. Any best and the newest are there."""
        self._chain: list[Position] = []
        self._for_good: set[int] = set()
        self._uses: Counter[str] = Counter()
        """For each file, the live checkpoints that need it."""
        self._unused: set[str] = set()
        self._deleter = Deleter(run.files)
        self._commits = 0
        self._results: dict[int, records.StageResult] = {}

    def resume(self, read: Callable[[Checkpoint], T]) -> T | None:
        """What `read` makes of the newest checkpoint that it does not find damaged."""
        history = read_history(self.run)
        readable = {each.position: each for each in history.live}
        damage, point, restored = [], None, None
        for position in sorted([*readable, *history.unreadable], key=lambda each: -each.step):
            try:
                if position in history.unreadable:
                    raise Damaged(history.unreadable[position])
                restored, point = read(readable[position]), position
                break
            except Damaged as error:
                # What a later attempt has pruned looks like damage from here.
                records.check_newest(self.run, self.number)
                damage.append(f"step {position.step}: {error}")
                log.warning("the checkpoint at step %d is damaged: %s", position.step, error)
        records.check_newest(self.run, self.number)
        history.check_not_lost()
        if damage and point is None:
            raise Damaged(
                "every checkpoint of this run is damaged, so it cannot be resumed; restore the "
                "files from a backup, or start again under a new id\n  " + "\n  ".join(damage)
            )
        if damage and point:
            log.warning("falling back to the checkpoint at step %d", point.step)
        records.record_resume(self.run, self.number, point)
        if point:
            older = filter(None, records.chain(history.records).values())
            self._chain = [point, *(each for each in older if each.attempt < point.attempt)]
            for each in history.live:
                if each.step <= point.step:
                    self._add(each)
            for position, how in history.unreadable.items():
                if position.step < point.step:
                    log.warning("the checkpoint at step %d is lost: %s", position.step, how)
        self._unused = set(history.files) - self._uses.keys()
        self._results = records.results(history.records)
        return restored

    def rank_by(self, monitor: Mapping[str, str]) -> None:
        """Rank what was resumed by `monitor`, whatever ranked it when it was saved."""
        self.live = [replace(each, monitor=monitor) for each in self.live]
        self.contenders = self.live[:]

    def repeat_copy(self) -> None:
        """For a save that replaces the newest, so that what has not changed is not sent again."""
        if self.live[-1].attempt == self.number:
            self._commits -= 1

    @property
    def copy(self) -> int:
        """Goes into the next save's shards, so that two consecutive checkpoints share no file."""
        return self._commits % 2

    def commit(
        self, standing: CheckpointInfo, shards: Sequence[tuple[str, Parts]], content: dict[str, Any]
    ) -> Checkpoint:
        """Store `shards`, each a group and its bytes, then the manifest, and then prune.

        A checkpoint of the newest one's step takes its place.
        """
        return self._seal(standing, self._store(shards), content)

    def _seal(
        self, standing: CheckpointInfo, written: list[Shard], content: dict[str, Any]
    ) -> Checkpoint:
        uploaded = sum(each.bytes for each in written if each.path(self.number) not in self._uses)
        replaced = [each for each in self.live[-1:] if each.step == standing.step]
        revision = sum(each.revision + 1 for each in replaced if each.attempt == self.number)
        fields: dict[str, Any] = {"attempt": self.number, "revision": revision}
        fields["uploaded_bytes"] = uploaded
        draft = Checkpoint(**asdict(standing), **fields, shards=tuple(written), sha256="")
        kept = self._kept([*(each for each in self.contenders if each.step < draft.step), draft])
        text = manifest.encode(
            standing,
            written,
            **fields,
            chain=[point.as_json() for point in self._chain],
            kept=asdict(policy.as_kept_steps(kept, self.keep)),
            **content,
        )
        path = draft.position.path
        self._put(path, text)
        if not self._commits:
            records.record_commit(self.run, self.number)
        self._commits += 1
        checkpoint = manifest.summary(manifest.decode(text, path), path)
        self._add(checkpoint)
        self._prune([*kept[:-1], checkpoint])
        self._unused = self._deleter.delete(self._doomed())
        return checkpoint

    def finish(self) -> records.StageResult:
        """Verify the last and the best checkpoint, and sweep what dead attempts left."""
        final = self.live[-1]
        damage = self._damage_in(final)
        # A later attempt may have pruned it, which is no damage.
        records.check_newest(self.run, self.number)
        if damage:
            raise TrainrelayError(f"the last checkpoint was damaged after it was saved: {damage}")
        result = records.StageResult(final.step, self._best_intact(final).step)
        self._results[final.stage] = result
        self._unused |= set(self.run.files.list(manifest.ROOT)) - self._uses.keys()
        self._prune(self._kept(self.contenders))
        delete_unused(self.run, self._doomed())
        return result

    def _best_intact(self, final: Checkpoint) -> Checkpoint:
        best = final
        for candidate in policy.ranked(self.live):
            if candidate is final or not (damage := self._damage_in(candidate)):
                best = candidate
                break
            log.warning("the checkpoint at step %d is damaged: %s", candidate.step, damage)
        if final.best not in (None, best.step):
            log.warning("step %d was the best, but is lost; step %d is next", final.best, best.step)
        return best

    def _damage_in(self, checkpoint: Checkpoint) -> str | None:
        return find_damage(self.run.files, checkpoint)

    def _store(self, shards: Sequence[tuple[str, Parts]]) -> list[Shard]:
        # What has not changed, such as a frozen backbone, is spared the slow digest.
        known = {shard.xxh3: shard.sha256 for each in self.live[-2:] for shard in each.shards}

        def store(given: tuple[str, Parts]) -> Shard:
            group, parts = given
            child.heartbeat()
            xxh3 = _digest(xxhash.xxh3_128(), parts)
            sha256 = known.get(xxh3) or _digest(hashlib.sha256(), parts)
            shard = Shard(sha256, sum(map(len, parts)), group, xxh3)
            if (path := shard.path(self.number)) not in self._uses:
                self._put(path, parts)
            return shard

        size = sum(len(part) for _, parts in shards for part in parts)
        return in_threads(store, shards, threads_for(size))

    def _put(self, path: str, content: Content) -> None:
        self._unused.add(path)
        self.run.files.put(path, content)

    def _add(self, checkpoint: Checkpoint) -> None:
        self.live.append(checkpoint)
        self.contenders.append(checkpoint)
        self._uses.update(checkpoint.paths)
        self._unused -= checkpoint.paths

    def _drop(self, checkpoint: Checkpoint) -> None:
        self.live = [each for each in self.live if each is not checkpoint]
        for path in checkpoint.paths:
            self._uses[path] -= 1
            if not self._uses[path]:
                del self._uses[path]
                self._unused.add(path)

    def _kept(self, contenders: Sequence[Checkpoint]) -> list[Checkpoint]:
        """It looks only at the contenders, so that a save is no slower in a longer run."""
        needed = {*self.needed(contenders), *(result.best for result in self._results.values())}
        needed |= self._for_good.intersection(each.step for each in contenders)
        return policy.kept(contenders, self.keep, needed)

    def _prune(self, kept: Sequence[Checkpoint]) -> None:
        self._for_good |= policy.permanent_steps(kept, self.keep)
        positions = {each.position for each in kept}
        for each in self.contenders:
            if each.position not in positions:
                self._drop(each)
        self.contenders = policy.retention_candidates(kept, self.keep, self._for_good)

    def _doomed(self) -> list[str]:
        """What to delete. A file outside the attempts' folders is not ours."""
        doomed = [path for path in self._unused if manifest.attempt_of(path)]
        # The list is fixed before this check. An attempt that claims later sees what replaced it.
        records.check_newest(self.run, self.number)
        return doomed


def _digest(hasher: Any, parts: Parts) -> str:
    for part in parts:
        hasher.update(part)
    return str(hasher.hexdigest())
