"""Buffers with `persistent=False` that have changed since their module was built.

`state_dict` leaves them out, because the constructor is expected to make them again. One that
training has changed is state all the same. It is saved in the state's `_metadata`, which
`load_state_dict` passes over, so the state still loads into a plain model.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trainrelay import torch_compat
from trainrelay.checkpoint.format.shard_file import is_plain
from trainrelay.torch_compat import non_persistent_names, own_buffers, state_metadata

KEY = "trainrelay.non_persistent"

Changes = dict[str, dict[str, Any]]
"""The changed buffers of each submodule, by its name. docs/checkpoints.md has the format."""

_WRITTEN, _REPLACED, _RESIZED = "written", "replaced", "resized"
_SCALARS = {bool, int, float, str, type(None), torch.dtype}
_OF_EVERY_MODULE = vars(nn.Module()).keys()


@dataclass
class _Initial:
    """One module, without its children, as its constructor left it."""

    originals: dict[str, Tensor | None]
    values: dict[str, Tensor | None]
    attributes: dict[str, Any]

    @property
    def settings(self) -> list[Any]:
        """These differ if it was built with other arguments. Text may be a path, so is left out."""
        return [each for each in self.attributes.values() if type(each) in (bool, int, float)]


_INITIAL = WeakIdKeyDictionary()


def record_initial(model: nn.Module) -> None:
    """Record the buffers as the constructor has left them. A second call changes nothing."""
    for module in model.modules():
        if module not in _INITIAL:
            buffers = _buffers(module)
            values = {name: _copy(each) for name, each in buffers.items()}
            _INITIAL[module] = _Initial(buffers, values, _attributes(module))


def share_initial(copy: nn.Module, model: nn.Module) -> None:
    """What has changed in `model` counts as changed in its copy too."""
    record_initial(model)
    modules = dict(model.named_modules())
    for name, own in copy.named_modules():
        if name in modules:
            _INITIAL[own] = _INITIAL[modules[name]]


def state_dict_of(stateful: Any) -> Any:
    """Its `state_dict`, which for a module holds the buffers that have changed, too."""
    state = stateful.state_dict()
    if isinstance(stateful, nn.Module) and isinstance(state, dict) and _owners(stateful):
        return _with_changes(state, _all_changes(stateful))
    return state


def tensors_in(state: Any) -> Iterator[Tensor]:
    for found in _metadata(state).get(KEY, {}).values():
        yield from (value for _, value in found["buffers"].values() if value is not None)


def as_weights(state: Any) -> dict[str, Tensor]:
    """The changed buffers that have kept their shape, by key. The others are taken for caches."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, found in _metadata(state).get(KEY, {}).items()
        for name, (how, value) in found["buffers"].items()
        if how != _RESIZED
    }


@torch.no_grad()
def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> list[str]:
    """Fill each such buffer for which `weights` has a tensor that fits. Returns their keys."""
    record_initial(model)
    filled = []
    for path, module in _owners(model).items():
        for name, buffer in _buffers(module).items():
            value = weights.get(key := f"{path}.{name}".lstrip("."))
            if buffer is not None and value is not None and value.shape == buffer.shape:
                own_buffers(module)[name] = value.to(buffer, copy=True)
                filled.append(key)
    return filled


def load(model: nn.Module, state: Any) -> None:
    """`load_state_dict`, and with it the buffers as they were when `state` was taken."""
    record_initial(model)
    changed = _metadata(state).get(KEY, {})
    if weights := as_weights(state):  # The code may have made one of them persistent since.
        state = _with_changes(state, changed)
        state.update({key: weights[key] for key in weights.keys() & model.state_dict().keys()})
    model.load_state_dict(state)
    # A state that says nothing of them leaves them as they are: a hook may have just set them.
    if KEY in _metadata(state):
        _apply(model, changed)


def copy_buffers(copy: nn.Module, model: nn.Module) -> None:
    """Give a copy of the model the buffers that the model has now."""
    _apply(copy, _all_changes(model))


def _all_changes(model: nn.Module) -> Changes:
    """The tensors in the result are the model's own, and not copies."""
    return {name: found for name, module in _owners(model).items() if (found := _changes(module))}


def _metadata(state: Any) -> Any:
    return (state_metadata(state) if isinstance(state, OrderedDict) else None) or {}


def _with_changes(state: Any, changed: Changes) -> Any:
    metadata = OrderedDict(state_metadata(state) or {}, **{KEY: changed})
    torch_compat.set_state_metadata(extended := OrderedDict(state), metadata)
    return extended


@torch.no_grad()
def _apply(model: nn.Module, changed: Changes) -> None:
    """Leave the model with these changes and no other. What it has no place for is left out."""
    for module in _owners(model).values():
        _reset(module)
    modules = dict(model.named_modules()) if changed else {}
    copies: dict[int, Tensor] = {}  # so that a buffer that modules share stays one
    for path in changed.keys() & modules.keys():
        module, found = modules[path], changed[path]
        # A cache fits only a module that was built alike, and only along with its noted length.
        is_alike = module not in _INITIAL or _INITIAL[module].settings == found["settings"]
        if is_alike:
            vars(module).update(found["attributes"])
        for name, (how, value) in found["buffers"].items():
            is_free = name in non_persistent_names(module) or not hasattr(module, name)
            present: Any = own_buffers(module).get(name)
            fits = present is not None and value is not None and present.shape == value.shape
            if not is_free or not (is_alike if how == _RESIZED else fits):
                continue
            is_written = how == _WRITTEN and present is not None
            if is_written and present.is_contiguous() and not present.is_inference():
                present.copy_(value)
                continue
            if value is not None and id(value) not in copies:
                copies[id(value)] = value.to(_device(present, module, model), copy=True).detach()
            module.register_buffer(name, copies.get(id(value)), persistent=False)


def _changes(module: nn.Module) -> dict[str, Any] | None:
    initial = _INITIAL.get(module) or _Initial({}, {}, _attributes(module))
    buffers = {
        name: (how, buffer)
        for name, buffer in _buffers(module).items()
        if (how := _how_changed(initial, name, buffer))
    }
    if not buffers:
        return None
    # A flag or a length that is kept beside a buffer would be wrong without it, and the reverse.
    attributes = {
        name: value
        for name, value in _attributes(module).items()
        if name not in initial.attributes or initial.attributes[name] != value
    }
    return {"buffers": buffers, "attributes": attributes, "settings": initial.settings}


def _how_changed(initial: _Initial, name: str, buffer: Tensor | None) -> str | None:
    first = initial.values.get(name)
    if first is None or buffer is None:
        return None if first is buffer else _RESIZED
    if first.shape != buffer.shape:
        return _RESIZED
    first = initial.values[name] = first.to(buffer.device)
    if torch.equal(first.to(buffer.dtype), buffer):  # `model.half()` changes no buffer's meaning
        return None
    return _WRITTEN if buffer is initial.originals[name] else _REPLACED


@torch.no_grad()
def _reset(module: nn.Module) -> None:
    if (initial := _INITIAL.get(module)) is None or not (found := _changes(module)):
        return
    for name in found["attributes"].keys() & initial.attributes.keys():
        vars(module)[name] = initial.attributes[name]
    for name, (how, present) in found["buffers"].items():
        first = initial.values.get(name)
        if how == _WRITTEN:
            present.data.copy_(first)
        elif name in initial.values:
            own_buffers(module)[name] = _copy(first, _device(present, module))


def _owners(model: nn.Module) -> dict[str, nn.Module]:
    return {name: each for name, each in model.named_modules() if non_persistent_names(each)}


def _buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own non-persistent buffers, without those that cannot be stored."""
    own = own_buffers(module)
    pairs = ((name, own[name]) for name in sorted(own.keys() & non_persistent_names(module)))
    return {name: t for name, t in pairs if t is None or (type(t) is Tensor and is_plain(t))}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE and _is_simple(value)
    }


def _is_simple(value: Any) -> bool:
    is_tuple = type(value) in (tuple, torch.Size)
    return all(map(_is_simple, value)) if is_tuple else type(value) in _SCALARS


def _copy(buffer: Tensor | None, device: torch.device | None = None) -> Tensor | None:
    return None if buffer is None else buffer.detach().to(device, copy=True)


def _device(present: Tensor | None, *modules: nn.Module) -> torch.device:
    if present is not None:
        return present.device
    parameters = (each for module in modules for each in module.parameters())
    return next((each.device for each in parameters), torch.device("cpu"))
