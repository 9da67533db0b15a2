"""Tensors that FSDP has spread over the ranks by their first dimension."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from trainrelay.errors import StateError

ROWS, REPLICATED = "rows", "replicated"


def is_distributed(value: Any) -> bool:
    # By name, since importing DTensor takes a second that one process need not spend.
    return isinstance(value, torch.Tensor) and type(value).__name__ == "DTensor"


def local(tensor: Any) -> torch.Tensor:
    """What this process holds of it."""
    return tensor.detach().to_local() if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def placement(tensor: Any, name: str) -> str | None:
    if not is_distributed(tensor):
        return None
    first, *more = tensor.placements
    if more or not (first.is_replicate() or first.is_shard(0)):
        raise StateError(
            f"cannot save {name}, a distributed tensor that is placed as {first}; "
            "keep its full_tensor() instead"
        )
    return REPLICATED if first.is_replicate() else ROWS


def first_row(tensor: Any) -> int:
    """Where `local(tensor)` begins."""
    if not is_distributed(tensor) or tensor.placements[0].is_replicate():
        return 0
    mesh = tensor.device_mesh
    return int(min(len(tensor), math.ceil(len(tensor) / mesh.size()) * mesh.get_local_rank()))


def placements(objects: Mapping[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The mesh and placement of each stored tensor that `objects` need distributed.

    A checkpoint from any strategy will do, so the objects have a say besides the manifest.
    """
    pairs: list[tuple[Any, Any]] = []
    for owner, stateful in objects.items():
        state = manifest["state"].get(owner)
        if isinstance(stateful, torch.nn.Module) and state and "$module" in state:
            own = dict(stateful.named_parameters(remove_duplicate=False))
            pairs += [(own.get(str(key)), value) for key, value in state["$module"][0]]
        elif isinstance(stateful, torch.optim.Optimizer) and state and "state" in state:
            numbered = dict(
                enumerate(p for group in stateful.param_groups for p in group["params"])
            )
            for number, values in state["state"].get("$dict", ()):
                pairs += [(numbered.get(number), value) for value in values.values()]
    spread = [(like, value) for like, value in pairs if is_distributed(like)]
    if not spread:
        return {}
    from torch.distributed.tensor import Replicate, Shard

    kinds = {name: entry.get("distributed") for name, entry in manifest["tensors"].items()}
    for like, value in spread:
        name = value.get("$tensor") if isinstance(value, dict) else None
        if name and tuple(manifest["tensors"][name]["shape"]) == like.shape:
            kinds[name] = ROWS
    mesh, how = spread[0][0].device_mesh, {ROWS: Shard(0), REPLICATED: Replicate()}
    return {
        name: {"device_mesh": mesh, "placements": [how[kind]]}
        for name, kind in kinds.items()
        if kind
    }
