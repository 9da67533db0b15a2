"""The manifest file, whose arrival commits a checkpoint. docs/checkpoints.md has the format."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from trainrelay.errors import Damaged, NewerFormat

FORMAT = 1
ROOT = "checkpoints"
SHARED = ROOT + "/shared-{}.json"

_OPENING = b'{"sha256":"'
_DIGEST = slice(len(_OPENING), len(_OPENING) + 64)
_PATH = re.compile(rf"{ROOT}/attempt-(\d+)/(?:step-(\d+)(?:\.(\d+))?\.json$)?")


class Position(NamedTuple):
    attempt: int
    step: int
    revision: int = 0
    """How often the attempt had saved this step before. A manifest is never overwritten."""

    @property
    def path(self) -> str:
        revision = f".{self.revision}" if self.revision else ""
        return f"{folder(self.attempt)}/step-{self.step:08d}{revision}.json"

    def as_json(self) -> dict[str, int]:
        return {key: value for key, value in self._asdict().items() if value or key != "revision"}


@dataclass(frozen=True)
class Shard:
    sha256: str
    bytes: int
    group: str
    """The object whose tensors it holds, with `:frozen` after it for those that do not train."""
    xxh3: str | None = None
    """A second digest, of 128 bits. It is checked many times faster than SHA-256."""

    def path(self, attempt: int) -> str:
        return f"{folder(attempt)}/{self.sha256}.safetensors"


@dataclass(frozen=True)
class SharedShard(Shard):
    """It stands in for an equal one, and lies in the folder of the attempt that wrote it."""

    attempt: int = 0

    def path(self, attempt: int) -> str:
        return super().path(self.attempt)


@dataclass(frozen=True)
class CheckpointInfo:
    """What ranking and retention need to know of a checkpoint."""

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
class KeptSteps:
    """The steps that retention keeps. A manifest of any other is left over, and not live."""

    since: int
    """This step and all later ones."""
    every: int | None
    steps: tuple[int, ...]

    def __contains__(self, step: int) -> bool:
        is_multiple = self.every is not None and step % self.every == 0
        return step >= self.since or is_multiple or step in self.steps


@dataclass(frozen=True)
class Checkpoint(CheckpointInfo):
    """A manifest without its tensors and state, small enough to hold thousands."""

    attempt: int
    shards: tuple[Shard, ...]
    uploaded_bytes: int
    sha256: str
    revision: int = 0
    kept: KeptSteps | None = None
    """What retention kept when this was committed, if the manifest says."""

    @property
    def position(self) -> Position:
        return Position(self.attempt, self.step, self.revision)

    @property
    def shard_paths(self) -> list[str]:
        return [shard.path(self.attempt) for shard in self.shards]

    @property
    def paths(self) -> set[str]:
        return {self.position.path, *self.shard_paths}

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)


_CHECKPOINT = TypeAdapter(Checkpoint)
Written = tuple[list[Shard], dict[str, Any]]


def folder(attempt: int) -> str:
    return f"{ROOT}/attempt-{attempt:04d}"


def attempt_of(path: str) -> int | None:
    return int(match[1]) if (match := _PATH.match(path)) else None


def position_of(path: str) -> Position | None:
    """The position of the manifest at `path`, or None for any other file."""
    match = _PATH.match(path)
    return Position(*map(int, match.groups("0"))) if match and match[2] else None


def finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def encode(info: CheckpointInfo, shards: list[Shard], **fields: Any) -> bytes:
    """The digest opens the file, and covers all of it with zeros in its own place."""
    manifest = {"sha256": "0" * 64, "format": FORMAT, **vars(info)}
    manifest |= {"shards": [vars(shard) for shard in shards], **fields}
    content = bytearray(json.dumps(manifest, separators=(",", ":"), allow_nan=False).encode())
    content[_DIGEST] = hashlib.sha256(content).hexdigest().encode()
    return bytes(content)


def merge_ranks(by_rank: list[Written]) -> Written:
    """Joins the shards that each rank has stored, and its index of them, into one."""
    (shards, content), *others = by_rank
    ranks = {}
    for rank, (their_shards, theirs) in enumerate(others, 1):
        own = theirs["own"]
        for entry in (*theirs["tensors"].values(), *own["tensors"].values()):
            for piece in entry["pieces"]:
                piece["shard"] += len(shards)
        for name, entry in theirs["tensors"].items():
            known = content["tensors"].setdefault(name, entry | {"pieces": []})
            known["pieces"] += entry["pieces"]
        if any(own.values()):
            ranks[str(rank)] = own
        shards = shards + their_shards
    return shards, content | ({"processes": len(by_rank), "ranks": ranks} if others else {})


def digest(hasher: Any, parts: Iterable[bytes | memoryview]) -> str:
    for part in parts:
        hasher.update(part)
    return str(hasher.hexdigest())


def is_intact(content: bytes) -> bool:
    zeroed = content[: _DIGEST.start] + b"0" * 64 + content[_DIGEST.stop :]
    return hashlib.sha256(zeroed).hexdigest().encode() == content[_DIGEST]


def parse_json(content: bytes | str, name: str) -> Any:
    """For JSON from the store, which anyone with access to the store may have written."""
    try:
        return json.loads(content)
    except RecursionError:
        raise Damaged(f"{name} cannot be read: its JSON is nested too deep") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{name} cannot be read as JSON: {error}") from None
    except ValueError:
        raise Damaged(f"{name} cannot be read: it holds a number with too many digits") from None


def decode(content: bytes, path: str) -> dict[str, Any]:
    manifest = parse_json(content, path)
    if not (isinstance(manifest, dict) and isinstance(manifest.get("format"), int)):
        raise Damaged(f"{path} is no manifest: it names no format")
    if manifest["format"] > FORMAT:
        raise NewerFormat(
            f"{path} is in checkpoint format {manifest['format']}, and this trainrelay reads up "
            f"to format {FORMAT}; upgrade trainrelay"
        )
    return manifest


def encode_summaries(checkpoints: list[Checkpoint]) -> bytes:
    """A JSON list, of whose items `summary` makes the checkpoints again."""
    return json.dumps([asdict(each) for each in checkpoints], separators=(",", ":")).encode()


def summary(manifest: Mapping[str, Any], path: str) -> Checkpoint:
    try:
        return _CHECKPOINT.validate_python(manifest)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = ".".join(map(str, problem["loc"]))
        raise Damaged(f"{path} cannot be read: {where}: {problem['msg']}") from None
