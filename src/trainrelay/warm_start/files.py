"""Which files make up a set of weights: the one that is named, and the shards that it lists."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path

from trainrelay.download import file_sha256
from trainrelay.errors import DataError, RecipeError

USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "variables/variables.index",
)
_ENDINGS = (
    *(".safetensors", ".index.json", ".pt", ".pth", ".pth.tar", ".bin", ".ckpt", ".pkl"),
    *(".h5", ".hdf5", ".keras", ".index"),
)


def choose(names: Collection[str], source: str) -> str:
    """The weights among the `names` in a folder or repository."""
    for name in USUAL_NAMES:
        if name in names:
            return name
    found = sorted(name for name in names if name.lower().endswith(_ENDINGS))
    found = [name for name in found if name.endswith(".index.json")] or found
    if not found:
        raise DataError(f"{source} has no weights file; name one in warm_start.from")
    if len(found) > 1:
        raise RecipeError(
            f"{source} has several weights files: {', '.join(found)}. Name one in the recipe:\n"
            f"warm_start:\n  from: {source.rstrip('/')}/{found[0]}"
        )
    return found[0]


def shards(path: Path) -> list[str]:
    """The names of the files beside `path` that it is the index of; none for a whole file."""
    if path.suffix == ".json":
        return sorted(set(shard_of_key(path).values()))
    if path.suffix == ".index":
        count = _tensorflow_shard_count(path)
        return [f"{path.stem}.data-{shard:05}-of-{count:05}" for shard in range(count)]
    return []


def shard_of_key(index: Path) -> dict[str, str]:
    try:
        listed: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        outside = [name for name in listed.values() if Path(name).name != name]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DataError(f"{index} is not an index of shards: it has no valid weight_map") from None
    if outside:
        raise DataError(f"{index} names the shard {outside[0]}, which is not in its own folder")
    return listed


def shard_paths(path: Path) -> list[Path]:
    paths = [path.with_name(name) for name in shards(path)]
    if absent := [shard.name for shard in paths if not shard.is_file()]:
        raise DataError(f"{path} needs {', '.join(absent)} beside it; copy all of its shards")
    return paths


def digest(path: Path) -> str:
    """A whole file's sha256. For an index: that of its own and its shards', one a line."""
    digests = [file_sha256(file) for file in (path, *shard_paths(path))]
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(f"{line}\n" for line in digests).encode()).hexdigest()


def _tensorflow_shard_count(index: Path) -> int:
    # TensorFlow opens no index without its shards, and a server lists no folder. The index is an
    # uncompressed table whose first record has an empty key, and this count as its first field.
    with index.open("rb") as file:
        head = file.read(6)
    if len(head) < 6 or head[:2] != b"\0\0" or head[3] != 8:
        raise DataError(f"{index} is not the index of a TensorFlow checkpoint")
    return head[4] if head[4] < 128 else head[4] - 128 + (head[5] << 7)
