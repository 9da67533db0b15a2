"""A checkpoint's weights as a plain safetensors file."""

import io
import json
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.format import shard_file
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.restore import read_weights
from trainrelay.store.base import Files


def write_weights(files: Files, checkpoint: Checkpoint, path: Path, name: str | None = None) -> int:
    """Tied weights are written under each of their keys. Returns the number of tensors."""
    state = read_weights(files, checkpoint, name)
    buffers = non_persistent.as_weights(state)
    tensors = {key: each for key, each in state.items() if isinstance(each, Tensor)} | buffers
    metadata = {"format": "pt"}
    if buffers:
        metadata[non_persistent.KEY] = "\n".join(buffers)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            # The library would write two keys of metadata in another order each time.
            file.writelines(shard_file.encode(tensors, metadata))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return len(tensors)


def non_persistent_in(source: bytes | Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those `tensors` of a safetensors file that `write_weights` has marked as such buffers."""
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    marked = (header.get("__metadata__") or {}).get(non_persistent.KEY, "").splitlines()
    return {key: tensors[key] for key in marked if key in tensors}
