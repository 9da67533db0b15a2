"""The objects whose state a checkpoint holds."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch

from trainrelay import torch_compat


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class OptionalState:
    """An object that stays as it is if a checkpoint lacks it, as those of an earlier release do."""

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
