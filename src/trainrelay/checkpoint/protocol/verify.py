"""Checks every byte of a run's checkpoints against its digest."""

from typing import Any

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.history import (
    History,
    MissingFile,
    read_by_digest,
    read_history,
)
from trainrelay.errors import Damaged
from trainrelay.store.base import Run


def verify_checkpoints(run: Run) -> list[dict[str, Any]]:
    """The `step` and `damage` of each checkpoint. A shard that several share is read once."""
    history = read_history(run)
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
