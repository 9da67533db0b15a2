"""A checkpoint's state, read back and verified, and its way into the objects."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import safetensors.torch
import torch

from trainrelay.checkpoint import tagged
from trainrelay.checkpoint.history import read_manifest, read_shard
from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.checkpoint.snapshot import Stateful, unwrapped
from trainrelay.errors import StateError, TrainrelayError
from trainrelay.store.interface import Files


def read_state(
    files: Files, checkpoint: Checkpoint, only: Collection[str] | None = None
) -> dict[str, Any]:
    """Each object's state, on the CPU: a GPU that held the training may not hold this as well."""
    return _read(files, checkpoint, read_manifest(files, checkpoint.position), only)


def read_weights(files: Files, checkpoint: Checkpoint, name: str | None = None) -> dict[str, Any]:
    """The state of the model that was validated: the EMA, where there is one."""
    manifest = read_manifest(files, checkpoint.position)
    name = name or manifest["weights"]
    if name not in manifest["state"]:
        names = ", ".join(manifest["state"])
        raise StateError(f"the checkpoint has no {name or 'model'}; its objects are {names}")
    for entry in manifest["tensors"].values():
        entry.pop("order", None)  # safetensors takes only contiguous tensors
    return _read(files, checkpoint, manifest, [name])[name]  # type: ignore[no-any-return]


def load_state(objects: Mapping[str, Stateful], state: Mapping[str, Any], step: int) -> None:
    if lacking := [name for name in objects if name not in state]:
        raise StateError(f"the checkpoint at step {step} holds no state of {', '.join(lacking)}")
    if extra := [name for name in state if name not in objects]:
        raise StateError(
            f"the checkpoint at step {step} holds the state of {', '.join(extra)} too, "
            f"but it is to be restored only into {', '.join(objects) or 'nothing'}"
        )
    # A scheduler may set the learning rate as it loads, so optimizers have the last word.
    for name in sorted(objects, key=lambda name: isinstance(objects[name], torch.optim.Optimizer)):
        try:
            unwrapped(objects[name]).load_state_dict(state[name])
        except TrainrelayError:
            raise
        except Exception as error:
            raise StateError(
                f"the state of {name} at step {step} does not fit; has its code changed? "
                f"{type(error).__name__}: {error}"
            ) from error


def _read(
    files: Files, checkpoint: Checkpoint, manifest: dict[str, Any], only: Collection[str] | None
) -> dict[str, Any]:
    wanted = [name for name in manifest["state"] if only is None or name in only]
    pieces = defaultdict(list)
    for name, entry in manifest["tensors"].items():
        for piece in entry["pieces"]:
            pieces[piece["shard"]].append((name, entry, piece))
    tensors: dict[str, torch.Tensor] = {}
    for number, shard in enumerate(checkpoint.shards):
        if shard.group.removesuffix(":frozen") not in wanted:
            continue
        stored = safetensors.torch.load(read_shard(files, checkpoint.attempt, shard))
        for name, entry, piece in pieces[number]:
            block = stored[piece["key"]]
            if name not in tensors:
                # An optimizer keeps the layout that it is given, and a fused one needs its model's.
                order = entry.get("order", range(block.ndim))
                tensors[name] = torch.empty_permuted(
                    entry["shape"], tuple(order), dtype=block.dtype, device="cpu"
                )
            spans = zip(piece["offset"], block.shape, strict=True)
            tensors[name][tuple(slice(start, start + size) for start, size in spans)] = block
    return {name: tagged.decode(manifest["state"][name], tensors.__getitem__) for name in wanted}
