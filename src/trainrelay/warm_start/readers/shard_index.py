"""Hugging Face's sharded weights: a JSON index that names the file of each tensor."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainrelay.errors import DataError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.readers import limits
from trainrelay.warm_start.readers.base import FileHead, WeightsReader
from trainrelay.warm_start.weights import Weights


class ShardIndexReader(WeightsReader):
    endings = (".index.json",)

    def __init__(self, read_shard: Callable[[Path, WarmStartConfig], Weights]) -> None:
        self._read_shard = read_shard

    def recognizes(self, head: FileHead) -> bool:
        if head.suffix == ".json" and head.size > limits.MAX_INDEX_BYTES:
            raise DataError(
                f"refused {head.source}: it has {head.size / 1e6:,.0f} MB, and the limit for an "
                f"index of shards is {limits.MAX_INDEX_BYTES >> 20} MiB; check warm_start.from"
            )
        return head.suffix == ".json"

    def shards(self, path: Path) -> list[str]:
        return sorted(set(_weight_map(path).values()))

    def read(self, path: Path, settings: WarmStartConfig) -> Weights:
        shards = {each.name: self._read_shard(each, settings) for each in self.shard_paths(path)}
        tensors = {}
        for key, name in _weight_map(path).items():
            if key not in shards[name].tensors:
                raise DataError(f"{path} places {key} in {name}, which lacks it; get both again")
            tensors[key] = shards[name].tensors[key]
        return Weights(tensors)


def _weight_map(index: Path) -> dict[str, str]:
    try:
        listed: dict[str, str] = _read_json(index)["weight_map"]
        outside = [name for name in set(listed.values()) if not _is_a_file_name(name)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DataError(f"{index} is not an index of shards: it has no valid weight_map") from None
    if outside:
        shard = f"{outside[0]!r:.200}"
        raise DataError(f"{index} names the shard {shard}, which is not in its own folder")
    if nested := [name for name in listed.values() if name.endswith(".json")]:
        raise DataError(f"{index} names another index, {nested[0]}, as a shard")
    return listed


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
