"""Which rank stores which tensor, so that none is stored twice, and how FSDP's are restored."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import xxhash

from trainrelay.checkpoint.format import shard_file, tagged_json
from trainrelay.checkpoint.format.manifest import digest
from trainrelay.checkpoint.save.snapshot import Snapshot
from trainrelay.distributed.communicator import Communicator
from trainrelay.distributed.dtensor import REPLICATED, ROWS, is_distributed, placement
from trainrelay.errors import StateError
from trainrelay.store.base import Parts


class SavePlanner:
    """The objects in `replicated` hold the same on every rank, or their rows of it.

    Any other, such as a hook, may differ. A rank stores of it only what rank 0 does not.
    """

    def __init__(self, comm: Communicator, replicated: Collection[str]) -> None:
        self.comm, self.replicated = comm, replicated
        self._layout: list[tuple[str, torch.Size]] = []
        self._per_rank: list[str] = []

    def assign(self, tensors: Mapping[str, torch.Tensor], groups: Mapping[str, str]) -> list[str]:
        """The names of the tensors that this rank is to copy. It asks no other rank."""
        sharded = {name for name, each in tensors.items() if placement(each, name) == ROWS}
        with_rows = {groups[name] for name in sharded}
        loads: dict[str, list[int]] = defaultdict(lambda: [0] * self.comm.world_size)
        self._layout, self._per_rank, mine = [], [], []
        for name, tensor in tensors.items():
            if name not in sharded and groups[name].removesuffix(":frozen") not in self.replicated:
                self._per_rank.append(name)
                continue
            self._layout.append((name, tensor.shape))
            load = loads[groups[name]]
            # Beside sharded tensors these are small, and every rank will have to read them.
            rank = 0 if groups[name] in with_rows else load.index(min(load))
            load[rank] += tensor.nbytes
            if name in sharded or rank == self.comm.rank:
                mine.append(name)
        return mine + self._per_rank

    def pack(self, snapshot: Snapshot, copy: int) -> tuple[list[tuple[str, Parts]], dict[str, Any]]:
        """As `Snapshot.pack`, for the snapshot that was assigned last. All ranks call it."""
        layout = _digest([repr(self._layout).encode()])
        states = {
            owner: _digest([json.dumps(each).encode()]) for owner, each in snapshot.state.items()
        }
        tensors = {
            name: _digest(shard_file.encode({name: snapshot.tensors[name]}, {}))
            for name in self._per_rank
        }
        first_layout, first_states, first_tensors = self.comm.broadcast((layout, states, tensors))
        if any(self.comm.all_gather(layout != first_layout)):
            raise StateError(
                f"the processes hold different tensors in {', '.join(self.replicated)}, so they "
                "cannot be saved as one; a hook must change them in the same way in every process"
            )
        if self.comm.is_rank_zero:
            return snapshot.pack(copy)
        same = {name for name, own in tensors.items() if own == first_tensors.get(name)}
        rest = {name: each for name, each in snapshot.tensors.items() if name not in same}
        shards, content = replace(snapshot, tensors=rest).pack(copy)
        index = content["tensors"]
        own = {
            "state": {k: v for k, v in snapshot.state.items() if states[k] != first_states.get(k)},
            "tensors": {name: index.pop(name) for name in tensors if name not in same},
        }
        return shards, {"tensors": index, "own": own}


def _digest(parts: Parts) -> str:
    return digest(xxhash.xxh3_128(), parts)


def placements(objects: Mapping[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The mesh and placement, by name, of each tensor that is to be restored as a distributed one.

    The checkpoint may be from any strategy, so the objects are consulted as well as the manifest.
    """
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
