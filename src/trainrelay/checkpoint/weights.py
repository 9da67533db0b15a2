"""A checkpoint's weights as a plain safetensors file."""

from pathlib import Path

import safetensors.torch
import torch

from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.checkpoint.restore import read_weights
from trainrelay.store.interface import Files


def write_weights(files: Files, checkpoint: Checkpoint, path: Path, name: str | None = None) -> int:
    """Tied weights are written under each of their keys. Returns the number of tensors."""
    tensors: dict[str, torch.Tensor] = {}
    seen = set()
    for key, value in read_weights(files, checkpoint, name).items():
        if isinstance(value, torch.Tensor):
            tensors[key] = value.clone() if id(value) in seen else value
            seen.add(id(value))
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return len(tensors)
