"""The objects whose state a checkpoint holds."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

import torch

from trainrelay import torch_compat
from trainrelay.errors import UsageError, suggestion


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class OptionalState:
    """An object that stays as it is if a checkpoint lacks it, as older checkpoints may."""

    def parameters(self) -> Iterable[torch.Tensor]:
        """A model's parameters that are in its state, so that frozen ones are stored only once."""
        return ()


def unwrapped(stateful: Any) -> Any:
    """The model inside torch.compile and DDP, whose keys are the ones that a user knows."""
    while True:
        if isinstance(stateful, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            stateful = stateful.module
        elif (original := torch_compat.compiled_original(stateful)) is not None:
            stateful = original
        else:
            return stateful


def modules_in(objects: Mapping[str, Stateful]) -> dict[str, torch.nn.Module]:
    return {name: each for name, each in objects.items() if isinstance(each, torch.nn.Module)}


def check_stateful(name: str, stateful: Any) -> None:
    if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
        raise UsageError(f"{name} cannot be saved: it lacks state_dict or load_state_dict")


def select(objects: Mapping[str, Stateful], only: Collection[str] | None) -> dict[str, Stateful]:
    names = [only] if isinstance(only, str) else objects if only is None else only
    for name in names:
        if name not in objects:
            raise UsageError(f"no object {name}{suggestion(name, objects)}")
    return {name: objects[name] for name in names}
