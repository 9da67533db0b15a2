"""A checkpoint's state, read back and verified, and its way into the objects."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from trainrelay import torch_compat
from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.format import shard_file, tagged_json
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.format.shard_file import is_plain
from trainrelay.checkpoint.io_threads import in_threads, threads_for
from trainrelay.checkpoint.multi_rank import placements
from trainrelay.checkpoint.protocol.history import read_manifest, read_shard
from trainrelay.checkpoint.stateful import OptionalState, Stateful, unwrapped
from trainrelay.distributed import dtensor
from trainrelay.distributed.communicator import SINGLE_PROCESS, Communicator
from trainrelay.distributed.deferred import LEAST_BYTES, DeferredTensor, Recorder
from trainrelay.errors import StateError, TrainrelayError
from trainrelay.store.base import Files


def read_state(
    files: Files,
    checkpoint: Checkpoint,
    only: Collection[str] | None = None,
    into: Mapping[str, Stateful] | None = None,
    comm: Communicator = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Each object's state. It is on the CPU, since the GPU may have no room for a second copy.

    The modules among `into` lend their tensors to be read into, so that no weight is held twice.
    Damage then leaves them half overwritten. Of a tensor that `into` has sharded, only this rank's
    rows are read, straight onto its device.
    """
    manifest = read_manifest(files, checkpoint.position)
    if manifest.get("processes") == comm.world_size:
        for key, own in manifest["ranks"].get(str(comm.rank), {}).items():
            manifest[key] |= own
    for name, placement in placements(into or {}, manifest).items():
        manifest["tensors"][name]["placement"] = placement
    return _read(files, checkpoint, manifest, only, dict(_read_targets(into or {}, manifest)))


def read_weights(
    files: Files, checkpoint: Checkpoint, name: str | None = None, recorder: Recorder | None = None
) -> dict[str, Any]:
    """The state of the model that was validated: the EMA, where there is one.

    With the `recorder` of a model that is yet to be sharded, large weights are deferred, and only
    this rank's rows of them are held.
    """
    manifest = read_manifest(files, checkpoint.position)
    name = name or manifest["weights"]
    if name not in manifest["state"]:
        names = ", ".join(manifest["state"])
        raise StateError(f"the checkpoint has no {name or 'model'}; its objects are {names}")
    for entry in manifest["tensors"].values():
        entry.pop("order", None)  # safetensors takes only contiguous tensors
    targets = (
        dict(_deferred_targets(files, checkpoint, manifest, name, recorder)) if recorder else {}
    )
    return _read(files, checkpoint, manifest, [name], targets)[name]  # type: ignore[no-any-return]


def read_evidence(files: Files, checkpoint: Checkpoint) -> dict[str, Any] | None:
    """What the training process recorded of the checkpoint's weights, or None."""
    return read_manifest(files, checkpoint.position).get("evidence")


def load_checkpoint(files: Files, checkpoint: Checkpoint, objects: Mapping[str, Stateful]) -> None:
    """The objects stay as they are if the checkpoint is damaged."""
    load_state(objects, read_state(files, checkpoint, objects), checkpoint.step)


def load_state(objects: Mapping[str, Stateful], state: Mapping[str, Any], step: int) -> None:
    objects = {
        name: unwrapped(each)
        for name, each in objects.items()
        if name in state or not isinstance(each, OptionalState)
    }
    if lacking := [name for name in objects if name not in state]:
        raise StateError(f"the checkpoint at step {step} holds no state of {', '.join(lacking)}")
    if extra := [name for name in state if name not in objects]:
        raise StateError(
            f"the checkpoint at step {step} holds the state of {', '.join(extra)} too, "
            f"but it is to be restored only into {', '.join(objects) or 'nothing'}"
        )
    # If the model now has another precision, the optimizer's state must follow it.
    converted = any(_has_other_types(each, state[name]) for name, each in objects.items())
    # A scheduler may set the learning rate as it loads, so optimizers have the last word.
    for name in sorted(objects, key=lambda name: isinstance(objects[name], torch.optim.Optimizer)):
        try:
            if isinstance(stateful := objects[name], torch.nn.Module):
                non_persistent.load(stateful, state[name])
            else:
                stateful.load_state_dict(state[name])
            if not converted:
                restore_types(stateful, state[name])
        except TrainrelayError:
            raise
        except Exception as error:
            raise StateError(
                f"the state of {name} at step {step} does not fit; has its code changed? "
                f"{type(error).__name__}: {error}"
            ) from error


def _has_other_types(stateful: Stateful, state: Any) -> bool:
    if not (isinstance(stateful, torch.nn.Module) and isinstance(state, Mapping)):
        return False
    pairs = ((own, state.get(key)) for key, own in stateful.named_parameters())
    return any(isinstance(saved, torch.Tensor) and saved.dtype != own.dtype for own, saved in pairs)


def _read(
    files: Files,
    checkpoint: Checkpoint,
    manifest: dict[str, Any],
    only: Collection[str] | None,
    targets: Mapping[str, torch.Tensor],
) -> dict[str, Any]:
    tensors: dict[str, torch.Tensor] = {}
    pieces = defaultdict(list)

    def to_fill(name: str) -> torch.Tensor:
        if name not in tensors:
            entry = manifest["tensors"][name]
            tensors[name] = targets[name] if name in targets else _empty(entry)
            place, first = _held_rows(tensors[name])
            for piece, offset in _pieces_in(entry, place, first):
                pieces[piece["shard"]].append((piece["key"], place, offset))
        return tensors[name]

    wanted = [name for name in manifest["state"] if only is None or name in only]
    state = {name: tagged_json.decode(manifest["state"][name], to_fill) for name in wanted}

    def unpack(number: int) -> None:
        shard = shard_file.Reader(read_shard(files, checkpoint.attempt, checkpoint.shards[number]))
        for piece in pieces[number]:
            shard.copy(*piece)

    size = sum(checkpoint.shards[number].bytes for number in pieces)
    in_threads(unpack, sorted(pieces), threads_for(size))
    return state


def _held_rows(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """What this process holds of `tensor`, and the row at which that begins."""
    if isinstance(tensor, DeferredTensor) and tensor.reader:
        rows = tensor.recorder.share.of(len(tensor))
        return tensor.reader(rows), rows.start
    return dtensor.local(tensor), dtensor.first_row(tensor) if tensor.ndim else 0


def _pieces_in(
    entry: Mapping[str, Any], held: torch.Tensor, first: int
) -> Iterator[tuple[Any, list[int]]]:
    """The pieces that reach into the `held` rows, and their offsets there."""
    if held.shape == tuple(entry["shape"]):
        yield from ((piece, piece["offset"]) for piece in entry["pieces"])
        return
    starts = {piece["offset"][0] for piece in entry["pieces"]}
    ends = dict(itertools.pairwise([*sorted(starts), entry["shape"][0]]))
    for piece in entry["pieces"]:
        start, *rest = piece["offset"]
        if max(start, first) < min(ends[start], first + len(held)):
            yield piece, [start - first, *rest]


def _deferred_targets(
    files: Files, checkpoint: Checkpoint, manifest: dict[str, Any], owner: str, recorder: Recorder
) -> Iterator[tuple[str, torch.Tensor]]:
    def read(name: str, own: slice, held: torch.Tensor, rows: slice) -> torch.Tensor:
        if rows == own:
            return held
        # A buffer needs all its rows, and so may a module that converts what it loads.
        alone = manifest | {"state": {name: {"$tensor": name}}}
        return _read(files, checkpoint, alone, None, {})[name][rows]  # type: ignore[no-any-return]

    for key, value in manifest["state"][owner].get("$module", [[]])[0]:
        name = value.get("$tensor") if isinstance(value, dict) else None
        if name and not str(key).endswith("_extra_state"):
            entry = manifest["tensors"][name]
            if math.prod(shape := entry["shape"]) >= LEAST_BYTES:
                own = recorder.share.of(shape[0])
                held = _empty(entry | {"shape": [own.stop - own.start, *shape[1:]]})
                yield name, recorder.stored(shape, held.dtype, partial(read, name, own, held))


def _empty(entry: Mapping[str, Any]) -> torch.Tensor:
    # An optimizer keeps the layout that it is given, and a fused one needs its model's.
    order = tuple(entry.get("order", range(len(entry["shape"]))))
    dtype = vars(torch).get(entry["dtype"])
    if not isinstance(dtype, torch.dtype) or not shard_file.is_storable(dtype):
        raise StateError(
            f"the checkpoint holds tensors of {entry['dtype']}, which this torch or safetensors "
            "cannot read; upgrade them"
        )
    if "placement" in entry:
        return torch.distributed.tensor.empty(entry["shape"], dtype=dtype, **entry["placement"])
    return torch.empty_permuted(entry["shape"], order, dtype=dtype, device="cpu")


def _read_targets(
    objects: Mapping[str, Stateful], manifest: Mapping[str, Any]
) -> Iterator[tuple[str, torch.Tensor]]:
    """The modules' tensors, each with the name of the stored one that would be copied into it."""
    for owner, stateful in objects.items():
        module, state = unwrapped(stateful), manifest["state"].get(owner)
        if not (_only_copies(module) and isinstance(state, dict) and "$module" in state):
            continue
        own = dict(module.named_parameters()) | dict(module.named_buffers())
        for key, value in state["$module"][0]:
            tensor = own.get(key) if isinstance(key, str) else None
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and isinstance(value, dict):
                assert tensor is not None
                entry = manifest["tensors"].get(value.get("$tensor"))
                kind = entry and (f"torch.{entry['dtype']}", tuple(entry["shape"]))
                if is_plain(tensor) and kind == (str(tensor.dtype), tensor.shape):
                    yield value["$tensor"], tensor.detach()


def _only_copies(module: Any) -> bool:
    """Whether only torch's code loads it. Other code may change a tensor before it reads it."""
    loads = getattr(module.load_state_dict, "__func__", None)
    return loads is torch.nn.Module.load_state_dict and not any(
        torch_compat.customizes_loading(each) for each in module.modules()
    )


def restore_types(stateful: Any, saved: Any) -> None:
    """Undo the casts of an optimizer that has just loaded `saved`, or of those within an object.

    `Optimizer.load_state_dict` casts every tensor to its parameter's type. That rounds a float32
    copy of bfloat16 weights, and turns a counter into a float. It also garbles text.
    """
    if not (stored := dict(_optimizers(saved))):
        return
    # A state_dict holds the optimizer's own dict for each parameter, and not a copy.
    for path, loaded in _optimizers(stateful.state_dict()):
        for number in loaded.keys() & stored.get(path, {}).keys():
            own, then = loaded[number], stored[path][number]
            if isinstance(own, dict) and isinstance(then, dict):
                # torch leaves `step` alone, unless a fused kernel needs it as float32.
                names = (own.keys() & then.keys()) - {"step"}
                own.update({name: _typed(own[name], then[name]) for name in names})


def _optimizers(state: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, dict[Any, Any]]]:
    if isinstance(state, dict) and "param_groups" in state and isinstance(state.get("state"), dict):
        yield path, state["state"]
    elif isinstance(state, dict | list | tuple):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _optimizers(item, (*path, key))


def _typed(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        if loaded.dtype == saved.dtype or loaded.shape != saved.shape:
            return loaded
        saved = dtensor.distribute_like(saved, loaded)
        return torch.empty_like(loaded, dtype=saved.dtype).copy_(saved)
    if isinstance(saved, str):
        return saved
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _typed(item, saved.get(key)) for key, item in loaded.items()}
    if type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(map(_typed, loaded, saved))
    return loaded
