"""A checkpoint's weights as a plain safetensors file."""

import json
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.format import shard_file
from trainrelay.checkpoint.format.manifest import Checkpoint, parse_json
from trainrelay.checkpoint.restore import read_weights
from trainrelay.store.base import Files

_TIED = "trainrelay.tied"
"""In a file's metadata: a JSON object from each key that was left out to the key of its tensor."""


def write_weights(files: Files, checkpoint: Checkpoint, path: Path, tied_once: bool = False) -> int:
    """Returns the number of tensors. Tied ones are written under each key, unless `tied_once`."""
    state = read_weights(files, checkpoint)
    buffers = non_persistent.as_weights(state)
    tensors = {key: each for key, each in state.items() if isinstance(each, Tensor)} | buffers
    metadata = {"format": "pt"}
    if buffers:
        metadata[non_persistent.KEY] = "\n".join(buffers)
    if tied_once and (tied := _find_tied(tensors)):
        metadata[_TIED] = json.dumps(tied)
        tensors = {key: each for key, each in tensors.items() if key not in tied}
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            # The library would write two keys of metadata in another order each time.
            file.writelines(shard_file.encode(tensors, metadata))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return len(tensors)


def non_persistent_in(source: Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those `tensors` of a safetensors file that `write_weights` has marked as such buffers."""
    marked = _read_metadata(source).get(non_persistent.KEY, "").splitlines()
    return {key: tensors[key] for key in marked if key in tensors}


def with_tied(source: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The `tensors` of a safetensors file, and the tied keys that `write_weights` left out."""
    tied = parse_json(_read_metadata(source).get(_TIED, "{}"), f"the file's {_TIED}")
    pairs = [(k, str(v)) for k, v in tied.items()] if isinstance(tied, dict) else []
    return tensors | {k: tensors[v] for k, v in pairs if v in tensors and k not in tensors}


def _find_tied(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """A checkpoint gives tied keys the very same tensor. The first of those keys stands for it."""
    first: dict[int, str] = {}
    owners = {key: first.setdefault(id(each), key) for key, each in tensors.items()}
    return {key: owner for key, owner in owners.items() if owner != key}


def _read_metadata(source: Path) -> dict[str, str]:
    with source.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return header.get("__metadata__") or {}
