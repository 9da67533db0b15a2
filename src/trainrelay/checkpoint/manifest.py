"""The manifest file, whose arrival commits a checkpoint. docs/checkpoints.md has the format."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from trainrelay.errors import NewerFormat

FORMAT = 1
ROOT = "checkpoints"

_OPENING = b'{"sha256":"'
_DIGEST = slice(len(_OPENING), len(_OPENING) + 64)
_PATH = re.compile(rf"{ROOT}/attempt-(\d+)/(?:step-(\d+)\.json$)?")


class Position(NamedTuple):
    attempt: int
    step: int

    @property
    def path(self) -> str:
        return f"{folder(self.attempt)}/step-{self.step:08d}.json"


@dataclass(frozen=True)
class Shard:
    sha256: str
    bytes: int
    group: str
    """The object whose tensors it holds, with `:frozen` after it for those that do not train."""
    xxh3: str | None
    """A second digest, of 128 bits. It is checked many times faster than SHA-256."""

    def path(self, attempt: int) -> str:
        return f"{folder(attempt)}/{self.sha256}.safetensors"


@dataclass(frozen=True)
class Standing:
    """Where a checkpoint stands in its run."""

    step: int
    stage: int
    metrics: Mapping[str, float | None]
    """Measured at this very step. None is a value that is not finite."""
    monitor: Mapping[str, str] | None
    """The `metric` and `mode` that rank it."""
    best: int | None
    """The step of the stage's best checkpoint so far."""

    @property
    def score(self) -> float | None:
        """The monitored metric, turned so that higher is better."""
        if self.monitor is None or (value := self.metrics.get(self.monitor["metric"])) is None:
            return None
        return value if self.monitor["mode"] == "max" else -value


@dataclass(frozen=True)
class Checkpoint(Standing):
    """A manifest without its tensors and state, small enough to hold thousands."""

    attempt: int
    shards: tuple[Shard, ...]
    uploaded_bytes: int
    sha256: str

    @property
    def position(self) -> Position:
        return Position(self.attempt, self.step)

    @property
    def shard_paths(self) -> list[str]:
        return [shard.path(self.attempt) for shard in self.shards]

    @property
    def paths(self) -> set[str]:
        return {self.position.path, *self.shard_paths}

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)


def folder(attempt: int) -> str:
    return f"{ROOT}/attempt-{attempt:04d}"


def attempt_of(path: str) -> int | None:
    return int(match[1]) if (match := _PATH.match(path)) else None


def position_of(path: str) -> Position | None:
    """The position of the manifest at `path`, or None for any other file."""
    match = _PATH.match(path)
    return Position(int(match[1]), int(match[2])) if match and match[2] else None


def finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def encode(standing: Standing, shards: list[Shard], **fields: Any) -> bytes:
    """The digest opens the file, and covers all of it with zeros in its own place."""
    manifest = {"sha256": "0" * 64, "format": FORMAT, **asdict(standing)}
    manifest |= {"shards": [asdict(shard) for shard in shards], **fields}
    content = bytearray(json.dumps(manifest, separators=(",", ":"), allow_nan=False).encode())
    content[_DIGEST] = hashlib.sha256(content).hexdigest().encode()
    return bytes(content)


def is_intact(content: bytes) -> bool:
    zeroed = content[: _DIGEST.start] + b"0" * 64 + content[_DIGEST.stop :]
    return hashlib.sha256(zeroed).hexdigest().encode() == content[_DIGEST]


def decode(content: bytes, path: str) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(content)
    if manifest["format"] > FORMAT:
        raise NewerFormat(
            f"{path} is in checkpoint format {manifest['format']}, and this trainrelay reads up "
            f"to format {FORMAT}; upgrade trainrelay"
        )
    return manifest


def summary(manifest: Mapping[str, Any]) -> Checkpoint:
    fields = {name: manifest[name] for name in Checkpoint.__dataclass_fields__}
    shards = tuple(
        Shard(s["sha256"], s["bytes"], s["group"], s.get("xxh3")) for s in manifest["shards"]
    )
    fields["shards"] = shards
    return Checkpoint(**fields)
