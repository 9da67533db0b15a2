"""What the store holds of a run: its live checkpoints, read and verified."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from trainrelay.checkpoint.format import manifest
from trainrelay.checkpoint.format.manifest import Checkpoint, Position, Shard, SharedShard
from trainrelay.checkpoint.io_threads import in_threads, threads_for
from trainrelay.checkpoint.protocol import freeing, policy, records, tags
from trainrelay.checkpoint.protocol.tags import EarlierBest, Tags
from trainrelay.errors import Damaged, UsageError
from trainrelay.process import child
from trainrelay.store.base import Files, Run, RunInfo

_MOST_READS = 4


@dataclass(frozen=True)
class History:
    records: records.Records
    files: list[str]
    """Every file under checkpoints/, abandoned and stray ones too."""
    live: list[Checkpoint]
    """In order of step. For a run that `is_freed`, they are those that it had."""
    unreadable: dict[Position, str]
    """Live checkpoints whose manifest is damaged, and how."""
    tags: Tags

    @property
    def is_freed(self) -> bool:
        return freeing.is_freed(self.records)

    def check_not_freed(self) -> None:
        if self.is_freed:
            raise freeing.Freed(
                "the run's checkpoints were freed by `prune` or `retention`. A version of it that "
                "is still registered holds its weights"
            )

    @property
    def best(self) -> int | None:
        """The last stage's best step, unless an earlier stage that it competes with did better."""
        step = self.stage_best
        own = next((each for each in self.live if each.step == step), None)
        earlier = self._earlier_best(own) if own else None
        if own and earlier and (own.score is None or earlier.score > own.score):
            return earlier.step
        return step

    @property
    def stage_best(self) -> int | None:
        """The last stage's best step. With nothing measured, that is its latest."""
        if not self.live:
            return None
        newest = self.live[-1]
        if result := records.results(self.records).get(newest.stage):
            return result.best
        return newest.step if newest.best is None else newest.best

    def best_of(self, checkpoints: Sequence[Checkpoint]) -> Checkpoint:
        """The best of some of `live`, or else the latest of them."""
        earlier = self._earlier_best(checkpoints[-1])
        return policy.best(checkpoints, earlier.first_stage if earlier else None) or checkpoints[-1]

    def _earlier_best(self, checkpoint: Checkpoint) -> EarlierBest | None:
        earlier = tags.earlier_best(self.tags, checkpoint.stage)
        return earlier if earlier and earlier.monitor == checkpoint.monitor else None

    def unused(self, kept: Sequence[Checkpoint]) -> list[str]:
        """The attempts' files that `kept` does not need."""
        dropped = records.dropped_groups(self.records)
        needed = {each.position.path for each in kept}
        needed |= {s.path(c.attempt) for c in kept for s in c.shards if s.group not in dropped}
        return [path for path in self.files if path not in needed and manifest.attempt_of(path)]

    def choose(self, which: str | int) -> Checkpoint:
        """The checkpoint that `best`, `latest` or a step means. No other is put in its place."""
        self.check_not_freed()
        damaged = {position.step: how for position, how in self.unreadable.items()}
        known = {each.step: each for each in self.live}
        if not known and not damaged:
            self.check_not_lost()
            raise UsageError("the run has no checkpoint yet")
        ends = [result.step for result in records.results(self.records).values()]
        latest = max([*known, *damaged, *ends])
        named = {"best": latest if self.best is None else self.best, "latest": latest}
        step = named.get(str(which), which)
        if step in known:
            return known[step]
        steps = ", ".join(map(str, known)) or "none"
        if step in damaged or isinstance(which, str):
            how = damaged.get(int(step), "its manifest is missing")
            raise Damaged(f"the checkpoint at step {step} is damaged: {how}. Others: {steps}")
        raise UsageError(f"the run has no checkpoint at step {which}; it has: {steps}")

    @property
    def is_lost(self) -> bool:
        return not self.live and not self.unreadable and records.has_committed(self.records)

    def check_not_lost(self) -> None:
        if self.is_lost:
            raise Damaged(
                "this run has committed checkpoints, but the store lists none of them; is its "
                "artifact folder mounted? It is never restarted from step 0 without a new id"
            )


def read_history(run: Run, known: Collection[Checkpoint] = ()) -> History:
    """Manifests never change, so those in `known` are not read again."""
    for _ in range(_MOST_READS):
        history, was_pruned = _read_history(run, known)
        if not was_pruned:
            break
        known = [*known, *history.live]
    return history


def _read_history(run: Run, known: Collection[Checkpoint]) -> tuple[History, bool]:
    """The history, and whether a run that is still training has pruned it meanwhile."""
    # Records first: a commit that they record is then sure to be in the listing.
    info = run.info()
    if digest := freeing.freed(info.records).get(freeing.RUN):
        path = freeing.SUMMARY.format(digest)
        stored = manifest.parse_json(read_by_digest(run.files, path, digest), path)
        had = [manifest.summary(each, path) for each in stored]
        return History(info.records, [], had, {}, info.tags), False
    files = run.files.list(manifest.ROOT)
    cached = {each.position: each for each in known}
    live: list[Checkpoint] = []
    unreadable, was_pruned = {}, False
    kept, named = tags.kept(info.tags), set()
    for position in _newest_first(info, files):
        # A store that refuses deletes, or a late upload, leaves manifests that were pruned.
        if kept and position.step not in kept and position.step not in named:
            continue
        try:
            if not (checkpoint := cached.get(position)):
                checkpoint = manifest.summary(read_manifest(run.files, position), position.path)
        except MissingFile:
            was_pruned = True
        except Damaged as damage:
            unreadable[position] = str(damage)
        else:
            kept = kept or checkpoint.kept
            named.add(checkpoint.best)
            live.append(checkpoint)
    for digest in records.shared(info.records):
        live = _with_shared_shards(run.files, digest, live)
    history = History(info.records, files, live[::-1], unreadable, info.tags)
    head = max(records.chain(info.records), default=0)
    newer = max(filter(None, map(manifest.attempt_of, files)), default=0) > head
    return history, was_pruned or newer or history.is_lost


def _with_shared_shards(files: Files, digest: str, live: list[Checkpoint]) -> list[Checkpoint]:
    """If the list is damaged, the checkpoints that need it lack shards, and are found damaged."""
    path = manifest.SHARED.format(digest)
    try:
        listed = manifest.parse_json(read_by_digest(files, path, digest), path)
    except Damaged:
        return live
    shared = {old: SharedShard(**fields) for old, fields in listed.items()}
    return [
        replace(each, shards=tuple(shared.get(s.path(each.attempt), s) for s in each.shards))
        for each in live
    ]


def _newest_first(info: RunInfo, files: list[str]) -> list[Position]:
    """The manifests on the chain of resumes. Of a step that was saved again, the last counts."""
    limits = records.chain(info.records)
    by_step = {
        position.step: position
        for position in sorted(filter(None, map(manifest.position_of, files)))
        if position.attempt in limits and position <= (limits[position.attempt] or position)
    }
    return [by_step[step] for step in sorted(by_step, reverse=True)]


class MissingFile(Damaged):
    """The file is absent, which may also mean that it has just been pruned."""


def read_manifest(files: Files, position: Position) -> dict[str, Any]:
    content = read_verified(files, position.path, manifest.is_intact)
    found = manifest.decode(content, position.path)
    if (found.get("attempt"), found.get("step"), found.get("revision", 0)) != position:
        raise Damaged(f"{position.path} holds the manifest of step {found.get('step')}")
    return found


def read_shard(files: Files, attempt: int, shard: Shard) -> bytes:
    path = shard.path(attempt)
    if shard.xxh3 is None:
        return read_by_digest(files, path, shard.sha256)
    return read_verified(files, path, lambda data: xxhash.xxh3_128_hexdigest(data) == shard.xxh3)


def read_by_digest(files: Files, path: str, sha256: str) -> bytes:
    return read_verified(files, path, lambda data: hashlib.sha256(data).hexdigest() == sha256)


def read_verified(files: Files, path: str, is_intact: Callable[[bytes], bool]) -> bytes:
    """Damaged means absent, or failing its digest twice: once may be a bad transfer."""
    for _ in range(2):
        child.heartbeat()
        content = files.get(path)
        if content is None:
            raise MissingFile(f"{path} is missing")
        if is_intact(content):
            return content
    raise Damaged(f"{path} does not match its digest")


def find_damage(files: Files, checkpoint: Checkpoint) -> str | None:
    """What is wrong with `checkpoint`, if anything. All of it is read."""
    try:
        read_manifest(files, checkpoint.position)
        attempt, threads = checkpoint.attempt, threads_for(checkpoint.bytes)
        in_threads(lambda shard: len(read_shard(files, attempt, shard)), checkpoint.shards, threads)
    except Damaged as damage:
        return str(damage)
    return None


def verify_checkpoints(run: Run) -> list[dict[str, Any]]:
    """The `step` and `damage` of each checkpoint, by SHA-256. A shared shard is read only once."""
    history = read_history(run)
    if history.is_freed:
        return []
    history.check_not_lost()
    problems: dict[str, str | None] = {}
    found = {position.step: [how] for position, how in history.unreadable.items()}
    for checkpoint in history.live:
        for shard in checkpoint.shards:
            path = shard.path(checkpoint.attempt)
            if path in problems or shard.group in records.dropped_groups(history.records):
                continue
            try:
                read_by_digest(run.files, path, shard.sha256)
                problems[path] = None
            except Damaged as damage:
                if isinstance(damage, MissingFile) and _was_pruned(run, checkpoint):
                    break
                problems[path] = str(damage)
        else:
            found[checkpoint.step] = list(filter(None, map(problems.get, checkpoint.shard_paths)))
    now = run.info().records
    if freeing.is_freed(now) or records.shared(now) != records.shared(history.records):
        return verify_checkpoints(run)  # Files were deleted on purpose meanwhile.
    for step in _required_steps(history) - {each.step for each in history.live} - found.keys():
        found[step] = [f"the manifest of step {step} is missing"]
    return [{"step": step, "damage": found[step]} for step in sorted(found)]


def _was_pruned(run: Run, checkpoint: Checkpoint) -> bool:
    """A run that is still training deletes checkpoints while they are being read."""
    return run.files.get(checkpoint.position.path) is None


def _required_steps(history: History) -> set[int]:
    """The steps that must have a checkpoint, whatever the retention."""
    newest_stage = history.live[-1].stage if history.live else 0
    result = records.results(history.records).get(newest_stage)
    return {*(result or ()), *(s for s in (history.best, history.stage_best) if s is not None)}
