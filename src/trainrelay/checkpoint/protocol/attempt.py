"""One attempt's side of the protocol. docs/checkpoints.md gives the rules and their reasons."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import xxhash

from trainrelay.checkpoint.format import manifest
from trainrelay.checkpoint.format.manifest import Checkpoint, CheckpointInfo, Position, Shard
from trainrelay.checkpoint.io_threads import in_threads, threads_for
from trainrelay.checkpoint.protocol import policy, records
from trainrelay.checkpoint.protocol.deletion import Deleter, delete_unused
from trainrelay.checkpoint.protocol.history import History, find_damage, read_history
from trainrelay.distributed.communicator import SINGLE_PROCESS, Communicator
from trainrelay.errors import Damaged, TrainrelayError
from trainrelay.process import child
from trainrelay.recipe.schema import KeepConfig
from trainrelay.store.base import Content, Parts, Run

log = logging.getLogger(__name__)

T = TypeVar("T")


class Attempt:
    """Call `resume` once, `commit` any number of times, one at a time, and then `finish`.

    `needed` names steps to keep beyond `keep`. With several ranks, all make the same calls: each
    reads and stores its own shards, and rank 0 alone lists, records, commits and deletes. No other
    code may use `comm`, because commits run beside the training thread.
    """

    def __init__(
        self,
        run: Run,
        number: int,
        keep: KeepConfig,
        needed: Callable[[Sequence[Checkpoint]], Collection[int]] = lambda _: (),
        comm: Communicator = SINGLE_PROCESS,
    ) -> None:
        self.run, self.number, self.keep, self.comm = run, number, keep, comm
        self.live: list[Checkpoint] = []
        self.candidates: list[Checkpoint] = []
        """Those of `live` that retention must still look at, with the best and the newest."""
        self._needed, self._deleter, self._commits = needed, Deleter(run.files), 0
        self._history: History | None = None
        self._chain: list[Position] = []
        self._permanent: set[int] = set()
        self._uses: Counter[str] = Counter()
        """For each file, the number of live checkpoints that need it."""
        self._unused: set[str] = set()
        self._results: dict[int, records.StageResult] = {}

    def has_checkpoint(self, stage: int) -> bool:
        """Whether `resume` will find a checkpoint of `stage`. It may yet prove to be damaged."""
        return any(each.stage == stage for each in self._read_history().live)

    def resume(self, read: Callable[[Checkpoint], T]) -> T | None:
        """What `read` makes of the newest checkpoint for which it does not raise `Damaged`."""
        history = self._read_history()
        readable = {each.position: each for each in history.live}
        damage, point, restored = [], None, None
        for position in sorted([*readable, *history.unreadable], key=lambda each: -each.step):
            try:
                if position in history.unreadable:
                    raise Damaged(history.unreadable[position])
                restored = self.comm.on_each_rank(partial(read, readable[position]))
                point = position
                break
            except Damaged as error:
                # What a later attempt has pruned looks like damage from here.
                self._check_newest()
                damage.append(f"step {position.step}: {error}")
                log.warning("the checkpoint at step %d is damaged: %s", position.step, error)
        self._check_newest()
        history.check_not_lost()
        if damage and point is None:
            raise Damaged(
                "every checkpoint of this run is damaged, so it cannot be resumed; restore the "
                "files from a backup, or start again under a new id\n  " + "\n  ".join(damage)
            )
        if damage and point:
            log.warning("falling back to the checkpoint at step %d", point.step)
        self.comm.on_rank_zero(lambda: records.record_resume(self.run, self.number, point))
        if point:
            self._continue_from(point, history)
        self._unused = set(history.files) - self._uses.keys()
        self._results = records.results(history.records)
        return restored

    def rank_by(self, monitor: Mapping[str, str]) -> None:
        """Rank the resumed checkpoints by `monitor`, whatever ranked them when they were saved."""
        self.live = [replace(each, monitor=monitor) for each in self.live]
        self.candidates = self.live[:]

    def copy_for(self, step: int) -> int:
        """0 and 1 in turn. It goes into the shards, so that consecutive checkpoints share no file.

        A step that is saved again keeps its number, so that unchanged shards are not sent again.
        """
        return (self._commits - bool(self._revision_for(step))) % 2

    def commit(
        self, info: CheckpointInfo, shards: Sequence[tuple[str, Parts]], content: dict[str, Any]
    ) -> None:
        """Store `shards`, each a group and its bytes, then the manifest, and then prune.

        If the newest checkpoint has the same step, the new one takes its place.
        """
        comm = self.comm
        stored = comm.gather((comm.on_each_rank(lambda: self._put_shards(shards)), content))
        checkpoint, kept = comm.on_rank_zero(lambda: self._put_manifest(info, stored))
        self._commits += not checkpoint.revision
        # Every rank must know which files are in use, so that it never writes one of them again.
        self._add(checkpoint)
        self._prune(kept)
        comm.on_rank_zero(self._delete_unused)

    def finish(self) -> records.StageResult:
        """Verify the last and the best checkpoint, and sweep away what dead attempts have left."""
        final = self.live[-1]
        damage = self._find_damage(final)
        # A later attempt may have pruned it, which is no damage.
        self._check_newest()
        if damage:
            raise TrainrelayError(f"the last checkpoint was damaged after it was saved: {damage}")
        result = records.StageResult(final.step, self._best_intact(final).step)
        self._results[final.stage] = result
        self.comm.on_rank_zero(self._sweep)
        return result

    def _read_history(self) -> History:
        """What the store held before this attempt wrote anything. It is read only once."""
        self._history = self._history or self.comm.on_rank_zero(lambda: read_history(self.run))
        return self._history

    def _check_newest(self) -> None:
        self.comm.on_rank_zero(lambda: records.check_newest(self.run, self.number))

    def _continue_from(self, point: Position, history: History) -> None:
        older = filter(None, records.chain(history.records).values())
        self._chain = [point, *(each for each in older if each.attempt < point.attempt)]
        for each in history.live:
            if each.step <= point.step:
                self._add(each)
        for position, how in history.unreadable.items():
            if position.step < point.step:
                log.warning("the checkpoint at step %d is lost: %s", position.step, how)

    def _revision_for(self, step: int) -> int:
        own = (each for each in self.live[-1:] if (each.attempt, each.step) == (self.number, step))
        return next((each.revision + 1 for each in own), 0)

    def _put_shards(self, shards: Sequence[tuple[str, Parts]]) -> list[Shard]:
        # What has not changed, such as a frozen backbone, is spared the slow digest.
        known = {shard.xxh3: shard.sha256 for each in self.live[-2:] for shard in each.shards}

        def put_shard(given: tuple[str, Parts]) -> Shard:
            group, parts = given
            child.heartbeat()
            xxh3 = manifest.digest(xxhash.xxh3_128(), parts)
            sha256 = known.get(xxh3) or manifest.digest(hashlib.sha256(), parts)
            shard = Shard(sha256, sum(map(len, parts)), group, xxh3)
            if (path := shard.path(self.number)) not in self._uses:
                self._put(path, parts)
            return shard

        size = sum(len(part) for _, parts in shards for part in parts)
        return in_threads(put_shard, shards, threads_for(size))

    def _put_manifest(
        self, info: CheckpointInfo, by_rank: list[manifest.Written]
    ) -> tuple[Checkpoint, set[Position]]:
        """Returns the new checkpoint, and the positions that retention keeps."""
        shards, content = manifest.merge_ranks(by_rank)
        uploaded = sum(each.bytes for each in shards if each.path(self.number) not in self._uses)
        fields: dict[str, Any] = {"attempt": self.number, "revision": self._revision_for(info.step)}
        fields["uploaded_bytes"] = uploaded
        draft = Checkpoint(**vars(info), **fields, shards=tuple(shards), sha256="")
        kept = self._kept([*(each for each in self.candidates if each.step < draft.step), draft])
        fields["chain"] = [point.as_json() for point in self._chain]
        fields["kept"] = vars(policy.as_kept_steps(kept, self.keep))
        path, text = draft.position.path, manifest.encode(info, shards, **fields, **content)
        self._put(path, text)
        if not self._commits:
            records.record_commit(self.run, self.number)
        return manifest.summary(manifest.decode(text, path), path), {each.position for each in kept}

    def _put(self, path: str, content: Content) -> None:
        self._unused.add(path)
        self.run.files.put(path, content)

    def _add(self, checkpoint: Checkpoint) -> None:
        self.live.append(checkpoint)
        self.candidates.append(checkpoint)
        self._uses.update(checkpoint.paths)
        self._unused -= checkpoint.paths

    def _drop(self, checkpoint: Checkpoint) -> None:
        self.live = [each for each in self.live if each is not checkpoint]
        for path in checkpoint.paths:
            self._uses[path] -= 1
            if not self._uses[path]:
                del self._uses[path]
                self._unused.add(path)

    def _kept(self, candidates: Sequence[Checkpoint]) -> list[Checkpoint]:
        """It looks only at the candidates, so that a save is no slower in a longer run."""
        needed = {*self._needed(candidates), *(result.best for result in self._results.values())}
        needed |= self._permanent.intersection(each.step for each in candidates)
        return policy.kept(candidates, self.keep, needed)

    def _prune(self, positions: Collection[Position]) -> None:
        """Forget the candidates that are not at `positions`. Their files become unused."""
        kept = [each for each in self.candidates if each.position in positions]
        for each in self.candidates:
            if each.position not in positions:
                self._drop(each)
        self._permanent |= policy.permanent_steps(kept, self.keep)
        self.candidates = policy.retention_candidates(kept, self.keep, self._permanent)
        if not self.comm.is_rank_zero:
            self._unused.clear()

    def _deletable(self) -> list[str]:
        """The unused files, but for any outside the attempts' folders, which are not ours."""
        paths = [path for path in self._unused if manifest.attempt_of(path)]
        # The list is fixed before this check. An attempt that claims later sees what replaced it.
        records.check_newest(self.run, self.number)
        return paths

    def _delete_unused(self) -> None:
        self._unused = self._deleter.delete(self._deletable())

    def _sweep(self) -> None:
        self._unused |= set(self.run.files.list(manifest.ROOT)) - self._uses.keys()
        self._prune({each.position for each in self._kept(self.candidates)})
        delete_unused(self.run, self._deletable())

    def _best_intact(self, final: Checkpoint) -> Checkpoint:
        best = final
        for candidate in policy.ranked(self.live):
            if candidate is final or not (damage := self._find_damage(candidate)):
                best = candidate
                break
            log.warning("the checkpoint at step %d is damaged: %s", candidate.step, damage)
        if final.best not in (None, best.step):
            log.warning("step %d was the best, but is lost; step %d is next", final.best, best.step)
        return best

    def _find_damage(self, checkpoint: Checkpoint) -> str | None:
        """Each rank reads a share of the shards."""
        share = checkpoint.shards[self.comm.rank :: self.comm.world_size]
        read = partial(find_damage, self.run.files, replace(checkpoint, shards=share))
        return next(filter(None, self.comm.all_gather(self.comm.on_each_rank(read))), None)
