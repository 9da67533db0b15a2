"""Which of a checkpoint's tensors a rank of an FSDP run restores as distributed ones.

The checkpoint may be from any strategy, so the objects are consulted as well as the manifest.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from trainrelay.checkpoint.format import tagged_json
from trainrelay.distributed.dtensor import REPLICATED, ROWS, is_distributed, placement


def placements(objects: Mapping[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The mesh and placement of each such tensor, by its name."""
    modules = [each for each in objects.values() if isinstance(each, torch.nn.Module)]
    parameters = (each for module in modules for each in module.parameters())
    sharded: Any = next(filter(is_distributed, parameters), None)
    if sharded is None:
        return {}
    from torch.distributed.tensor import Replicate, Shard

    index = manifest["tensors"]
    kinds = {name: entry.get("distributed") for name, entry in index.items()}
    for owner, stateful in objects.items():
        for name, like in _templates_for(owner, stateful, manifest["state"].get(owner)):
            if name in index and tuple(index[name]["shape"]) == like.shape:
                kinds[name] = placement(like, name) or kinds[name]
    how = {ROWS: Shard(0), REPLICATED: Replicate()}
    mesh = sharded.device_mesh
    return {n: {"device_mesh": mesh, "placements": [how[k]]} for n, k in kinds.items() if k}


def _templates_for(owner: str, stateful: Any, stored: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The name of each stored tensor, with a live one whose placement it takes if shapes match."""
    if isinstance(stateful, torch.optim.Optimizer):  # it has no state before its first step
        numbered = dict(enumerate(p for group in stateful.param_groups for p in group["params"]))
        for number, values in stored.get("state", {}).get("$dict", ()):
            for value in values.values() if number in numbered else ():
                if isinstance(value, dict) and "$tensor" in value:
                    yield value["$tensor"], numbered[number]
        return
    held: dict[str, torch.Tensor] = {}

    def keep(tensor: torch.Tensor, name: str) -> str:
        held[name] = tensor
        return name

    with suppress(Exception):  # nothing else asks a hook for its state before the first step
        tagged_json.encode(stateful.state_dict(), owner, keep)
    yield from held.items()
