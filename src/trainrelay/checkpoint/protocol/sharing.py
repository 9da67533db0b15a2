"""Lets a finished run's checkpoints share one copy of their frozen weights.

While a run trains, each attempt holds two copies, so that one damaged file leaves a checkpoint.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trainrelay.checkpoint.format import manifest
from trainrelay.checkpoint.format.manifest import Checkpoint, Shard
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.history import read_shard
from trainrelay.errors import Damaged
from trainrelay.store.base import Run

LEAST_BYTES = 64 << 20
"""Below this, the second copy is worth its room."""

_COPY_NUMBERS = b'{"copy":"0"}', b'{"copy":"1"}'


def share_frozen_shards(
    run: Run, attempt: int, best: Checkpoint, kept: Sequence[Checkpoint]
) -> bool:
    """Record that the frozen shards of `best` stand in for their equals. Returns whether any do.

    It deletes nothing. A history that is read afterwards counts the equals as unused.
    """
    own = _frozen(best)
    others = {path: s for each in kept for path, s in _frozen(each).items() if path not in own}
    if sum(each.bytes for each in others.values()) < LEAST_BYTES:
        return False
    stand_ins: dict[str, dict[str, Any]] = {}
    for path, shard in own.items():
        with suppress(Damaged):  # Its equal then stays.
            digests = _digests_as_either_copy(read_shard(run.files, best.attempt, shard))
            stand_ins |= dict.fromkeys(
                digests, vars(shard) | {"attempt": manifest.attempt_of(path)}
            )
    shared = {path: stand_ins[s.sha256] for path, s in others.items() if s.sha256 in stand_ins}
    if shared:
        digest = hashlib.sha256(content := json.dumps(shared).encode()).hexdigest()
        run.files.put(manifest.SHARED.format(digest), content)
        records.check_newest(run, attempt)
        records.record_shared(run, attempt, digest)
    return bool(shared)


def _frozen(checkpoint: Checkpoint) -> dict[str, Shard]:
    shards = (each for each in checkpoint.shards if each.group.endswith(":frozen"))
    return {each.path(checkpoint.attempt): each for each in shards}


def _digests_as_either_copy(content: bytes) -> list[str]:
    """The two copies of a shard differ only in one digit of their header."""
    end = 8 + int.from_bytes(content[:8], "little")
    header, tensors = content[:end], memoryview(content)[end:]
    headers = (header.replace(*pair, 1) for pair in (_COPY_NUMBERS, _COPY_NUMBERS[::-1]))
    return [manifest.digest(hashlib.sha256(), [each, tensors]) for each in headers]
