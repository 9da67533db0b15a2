"""Which rank stores which tensor, so that nothing is stored twice."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
import xxhash

from trainrelay.checkpoint.format import manifest, shard_file
from trainrelay.checkpoint.save.snapshot import Snapshot
from trainrelay.distributed import dtensor
from trainrelay.distributed.communicator import Communicator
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
        sharded = {
            name for name, each in tensors.items() if dtensor.placement(each, name) == dtensor.ROWS
        }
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
        same = {name for name, digest in tensors.items() if digest == first_tensors.get(name)}
        rest = {name: each for name, each in snapshot.tensors.items() if name not in same}
        shards, content = replace(snapshot, tensors=rest).pack(copy)
        index = content["tensors"]
        own = {
            "state": {k: v for k, v in snapshot.state.items() if states[k] != first_states.get(k)},
            "tensors": {name: index.pop(name) for name in tensors if name not in same},
        }
        return shards, {"tensors": index, "own": own}


def _digest(parts: Parts) -> str:
    return manifest.digest(xxhash.xxh3_128(), parts)
