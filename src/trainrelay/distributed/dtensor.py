"""Tensors that FSDP has spread over the ranks by their first dimension."""

import math
from typing import Any, NamedTuple

import torch

from trainrelay.errors import StateError

ROWS, REPLICATED = "rows", "replicated"


def is_distributed(value: Any) -> bool:
    # By name, since importing DTensor takes a second that one process need not spend.
    return isinstance(value, torch.Tensor) and type(value).__name__ == "DTensor"


def local(tensor: Any) -> torch.Tensor:
    """What this process holds of it."""
    return tensor.detach().to_local() if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def distribute_like(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    """A whole `tensor`, which every rank has, spread over the ranks as `like` is."""
    if is_distributed(tensor) or not is_distributed(like):
        return tensor
    return torch.distributed.tensor.distribute_tensor(
        tensor, like.device_mesh, like.placements, src_data_rank=None
    )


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
    return int(RowShare(mesh.get_local_rank(), mesh.size()).of(len(tensor)).start)


class RowShare(NamedTuple):
    """Which rows of each weight FSDP gives to a rank."""

    rank: int
    world_size: int

    def of(self, rows: int) -> slice:
        each = math.ceil(rows / self.world_size)
        return slice(min(rows, each * self.rank), min(rows, each * (self.rank + 1)))
