"""A copy of the objects' state that training cannot change, its check, and its shards."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from trainrelay import torch_compat
from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.format import shard_file, tagged_json
from trainrelay.checkpoint.format.shard_file import is_plain
from trainrelay.checkpoint.save.staging import StagingBuffers
from trainrelay.checkpoint.stateful import OptionalState, Stateful, unwrapped
from trainrelay.distributed import dtensor
from trainrelay.errors import Diverged, StateError
from trainrelay.store.base import Parts

SHARD_BYTES = 64 << 20

Assign = Callable[[Mapping[str, torch.Tensor], Mapping[str, str]], Iterable[str]]
_CHUNK = 1 << 20


class TensorPiece(NamedTuple):
    tensor: str
    offset: tuple[int, ...]
    data: torch.Tensor

    @property
    def key(self) -> str:
        place = ",".join(map(str, self.offset))
        return f"{self.tensor}@{place}" if any(self.offset) else self.tensor


class ShardPlacement(NamedTuple):
    placement: str
    shape: torch.Size
    first_row: int


@dataclass(frozen=True)
class Snapshot:
    state: dict[str, Any]
    """Tagged JSON for each object."""
    tensors: dict[str, torch.Tensor]
    groups: dict[str, str]
    orders: dict[str, list[int]]
    """For a tensor that was not contiguous, its dimensions from the outermost in memory."""
    placements: dict[str, ShardPlacement]
    """For a distributed tensor. `tensors` has only this rank's rows of it."""
    non_persistent: Collection[str] = ()
    """The tensors that are non-persistent buffers."""

    def pack(self, copy: int) -> tuple[list[tuple[str, Parts]], dict[str, Any]]:
        """Each shard's group and bytes, and what the manifest says of tensors and state."""
        shards = self._plan()
        index: dict[str, Any] = {
            name: {"dtype": str(t.dtype).removeprefix("torch."), "shape": t.shape, "pieces": []}
            for name, t in self.tensors.items()
        }
        for name in index.keys() & self.orders:
            index[name]["order"] = self.orders[name]
        for name in index.keys() & self.placements:
            index[name] |= {"shape": self.placements[name].shape}
            index[name] |= {"distributed": self.placements[name].placement}
        for number, (_, pieces) in enumerate(shards):
            for piece in pieces:
                entry = {"shard": number, "key": piece.key, "offset": piece.offset}
                index[piece.tensor]["pieces"].append(entry)
        metadata = {"copy": str(copy)}
        made = [
            (group, shard_file.encode({piece.key: piece.data for piece in pieces}, metadata))
            for group, pieces in shards
        ]
        return made, {"tensors": index, "state": self.state}

    def _plan(self) -> list[tuple[str, list[TensorPiece]]]:
        shards: list[tuple[str, list[TensorPiece]]] = []
        filling: dict[tuple[str, bool], list[TensorPiece]] = {}
        room: dict[tuple[str, bool], int] = {}
        for name, tensor in self.tensors.items():
            placements, offset = self.placements.get(name), (0,) * tensor.ndim
            # What every rank reads lies apart from the rows that only one needs.
            kind = self.groups[name], bool(placements and placements.placement == dtensor.ROWS)
            if placements and kind[1]:
                if not len(tensor):
                    continue
                offset = (placements.first_row, *offset[1:])
            for piece in _split(TensorPiece(name, offset, tensor)):
                if piece.data.nbytes > room.get(kind, -1):
                    filling[kind], room[kind] = [], SHARD_BYTES
                    shards.append((kind[0], filling[kind]))
                filling[kind].append(piece)
                room[kind] -= piece.data.nbytes
        return shards


def take_snapshot(
    objects: Mapping[str, Stateful], buffers: StagingBuffers, assign: Assign | None = None
) -> Snapshot:
    """Copy the state of `objects` into `buffers`, which the last snapshot thereby loses.

    `assign` gets all tensors and their groups, and names the ones that this rank is to copy.
    """
    state, groups, orders, placements = {}, {}, {}, {}
    # The tensors are held too: a freed one's address could be reused and mistaken for a tie.
    sources: dict[str, torch.Tensor] = {}

    def keep(
        owner: str, frozen: set[Any], names: dict[Any, str], tensor: torch.Tensor, name: str
    ) -> str:
        """`names` has the first tensor at an address under that, and others under their view."""
        if not is_plain(tensor):
            kind = "meta" if tensor.is_meta else "nested" if tensor.is_nested else tensor.layout
            raise StateError(f"cannot save {name}, a {kind} tensor of {tensor.dtype}")
        placement = dtensor.placement(tensor, name)
        key: Any = _memory(tensor) if placement else tensor.data_ptr()
        if key in names and _memory(sources[names[key]]) != _memory(tensor):
            key = _memory(tensor)
        if key in names:
            return names[key]
        while name in sources:
            name += "'"
        names[key], sources[name] = name, tensor
        groups[name] = f"{owner}:frozen" if frozen and _memory(tensor) in frozen else owner
        if placement:
            placements[name] = ShardPlacement(placement, tensor.shape, dtensor.first_row(tensor))
        elif not tensor.is_contiguous():
            orders[name] = sorted(range(tensor.ndim), key=lambda i: -tensor.stride()[i])
        return name

    extra: set[str] = set()
    for owner, stateful in objects.items():
        is_model = isinstance(stateful, torch.nn.Module | OptionalState)
        parameters = stateful.parameters() if is_model else ()  # type: ignore[attr-defined]
        frozen = {_memory(p) for p in parameters if not p.requires_grad and is_plain(p)}
        own = non_persistent.state_dict_of(unwrapped(stateful))
        state[owner] = tagged_json.encode(own, owner, partial(keep, owner, frozen, {}))
        if changed := set(map(id, non_persistent.tensors_in(own))):
            extra |= {name for name, each in sources.items() if id(each) in changed}
    # Each rank has non-persistent buffers of its own, and a cache may differ even in its shape.
    if assign:
        assigned = assign(sources, groups | dict.fromkeys(extra, ""))
        sources = {name: dtensor.local(sources[name]) for name in assigned}
    buffers.fill(sources)
    return Snapshot(state, buffers.host, groups, orders, placements, extra)


def _memory(tensor: torch.Tensor) -> tuple[Any, ...]:
    if dtensor.is_distributed(tensor):  # a rank may hold no row of it, and so have no address
        own = dtensor.local(tensor)
        return torch_compat.storage_id(own), own.storage_offset(), tensor.shape, tensor.stride()
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *view


def _split(piece: TensorPiece, axis: int = 0) -> Iterator[TensorPiece]:
    """`piece` in contiguous blocks that each fit in a shard."""
    data = piece.data
    if data.nbytes <= SHARD_BYTES:
        yield piece
        return
    most = max(1, SHARD_BYTES // (math.prod(data.shape[axis + 1 :]) * data.itemsize))
    for start in range(0, data.shape[axis], most):
        offset = (*piece.offset[:axis], piece.offset[axis] + start, *piece.offset[axis + 1 :])
        block = data.narrow(axis, start, min(most, data.shape[axis] - start))
        yield from _split(TensorPiece(piece.tensor, offset, block), axis + 1)


class FiniteCheck:
    """Keeps weights that have turned NaN from pushing healthy checkpoints out."""

    def __init__(self, modules: Mapping[str, Any]) -> None:
        self.names = set(modules)
        # A tensor may start out infinite for good reason, as an attention mask does.
        self.exempt = {
            f"{name}/{key}"
            for name, module in modules.items()
            for key, value in unwrapped(module).state_dict().items()
            if isinstance(value, torch.Tensor) and is_plain(value) and not _is_finite(value)
        }

    def check(self, snapshot: Snapshot, step: int) -> None:
        for name, tensor in snapshot.tensors.items():
            watched = snapshot.groups[name] in self.names and name not in self.exempt
            if watched and name not in snapshot.non_persistent and not _is_finite(tensor):
                raise Diverged(
                    f"{name} holds NaN or infinity after step {step}, so it was not saved; "
                    "the earlier checkpoints are kept"
                )


def _is_finite(tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    # Through NumPy, because torch would start a second pool of threads beside the trainer's.
    tensor = dtensor.local(tensor)
    chunks = tensor.detach().flatten().split(_CHUNK) if tensor.numel() > _CHUNK else [tensor]
    arrays = ((each if each.itemsize >= 4 else each.float()).numpy(force=True) for each in chunks)
    return all(np.isfinite(array).all() for array in arrays)
