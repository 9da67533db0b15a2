"""Which files make up a set of weights: the one that is named, and the shards that it lists."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import DataError, RecipeError
from trainrelay.warm_start import formats, limits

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
    format = formats.identify(path)
    if format == "index":
        return sorted(set(shard_of_key(path).values()))
    if format == "tensorflow":
        count = _tensorflow_shard_count(path)
        return [f"{path.stem}.data-{shard:05}-of-{count:05}" for shard in range(count)]
    if format == "tensorflow-shard":
        raise DataError(f"{path} is a shard; name {path.stem}.index in warm_start.from")
    return []


def shard_of_key(index: Path) -> dict[str, str]:
    try:
        listed: dict[str, str] = _read_json(index)["weight_map"]
        outside = [name for name in set(listed.values()) if not _is_a_file_name(name)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DataError(f"{index} is not an index of shards: it has no valid weight_map") from None
    if outside:
        raise DataError(
            f"{index} names the shard {outside[0]!r:.200}, which is not in its own folder"
        )
    if nested := [name for name in listed.values() if name.endswith(".json")]:
        raise DataError(f"{index} names another index, {nested[0]}, as a shard")
    return listed


def shard_paths(path: Path) -> list[Path]:
    paths = [path.with_name(name) for name in shards(path)]
    if absent := [shard.name for shard in paths if not shard.is_file()]:
        names = ", ".join(absent[:5]) + (f" and {len(absent) - 5} more" if absent[5:] else "")
        raise DataError(f"{path} needs {names} beside it; copy all of its shards")
    return paths


def digest(path: Path) -> str:
    """A whole file's sha256. For an index: that of its own and its shards', one a line."""
    beside = shard_paths(path)
    for shard in beside:  # before any is hashed, which takes minutes if it is large
        formats.identify(shard)
    digests = [file_sha256(file) for file in (path, *beside)]
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(f"{line}\n" for line in digests).encode()).hexdigest()


def _read_json(index: Path) -> Any:
    def whole_number(text: str) -> int:
        if len(text) > limits.MAX_DIGITS:
            limit = f"the limit of {limits.MAX_DIGITS}"
            raise limits.exceeded(index, f"it has a number of {len(text):,} digits, over {limit}")
        return int(text)

    text = index.read_bytes()
    # Each costs some 70 bytes of memory for three in the file. An index needs only a few.
    if text.count(b"[") + text.count(b"{") > limits.MAX_INDEX_CONTAINERS:
        limit = f"the limit of {limits.MAX_INDEX_CONTAINERS:,}"
        raise limits.exceeded(index, f"it opens more lists and objects than {limit}")
    try:
        content = json.loads(text, parse_int=whole_number)
    except RecursionError:
        raise limits.too_deep(index) from None
    level = [content]
    for _ in range(limits.MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise limits.too_deep(index)
    return content


def _is_a_file_name(name: str) -> bool:
    plain = Path(name).name == name and name not in ("", "..")
    return plain and name.isprintable() and len(name.encode()) <= 255


def _tensorflow_shard_count(index: Path) -> int:
    # TensorFlow opens no index without its shards, and a server lists no folder. The index is an
    # uncompressed table whose first record has an empty key, and this count as its first field.
    with index.open("rb") as file:
        head = file.read(6)
    return head[4] if head[4] < 128 else head[4] - 128 + (head[5] << 7)
