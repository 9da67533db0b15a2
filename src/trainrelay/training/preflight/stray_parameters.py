"""Refuses an objective's own parameter that gathers gradients, and that nothing trains."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainrelay import torch_compat
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.object_graph import reachable
from trainrelay.training.loop import Callback
from trainrelay.training.optimizer import optimized_parameters
from trainrelay.training.train_step import TrainStep

_HIDDEN = (torch_compat.SUBMODULES, torch_compat.PARAMETERS)


class StrayParameters(Callback):
    """It looks at the gradients that the steps have left, so it runs none of the user's code."""

    def __init__(self, builder: Builder, step: TrainStep, hooks: Sequence[Any]) -> None:
        self.builder, self.step, self.hooks = builder, step, hooks
        self._watched: dict[Tensor, tuple[str, nn.Module | None, float]] = {}
        """Each one's name, the module that it belongs to, and a sum that shows a change."""
        self._steps = 0
        self._waited_for: set[Tensor] = set()
        self._find(Tensor)

    def on_step_done(self) -> None:
        self._steps += 1
        if self._steps == 1:  # The first loss may have made more.
            self._find(nn.Parameter)
        for tensor, (name, module, total) in list(self._watched.items()):
            if tensor.grad is None or (module is not None and not module.training):
                continue
            if _total(tensor) != total or self._is_optimized(tensor):
                del self._watched[tensor]
            elif self._is_certain(tensor):
                raise self.builder.error(
                    ("objective",),
                    f": its parameter {name} gets a gradient, but the optimizer has only the "
                    "model's, so it would never change. To train it, move it into the model. To "
                    "keep it as it is, freeze it with requires_grad_(False)",
                )

    def _is_certain(self, tensor: Tensor) -> bool:
        """The objective may update a plain tensor itself, in its next call."""
        has_waited = tensor in self._waited_for
        self._waited_for.add(tensor)
        return has_waited or isinstance(tensor, nn.Parameter) or self.step.state.stopping

    def _find(self, kind: type[Tensor]) -> None:
        model = self.step.state.model
        modules = {id(each) for each in model.modules()}
        found = list(reachable({"": self.step.objective}, lambda each: id(each) not in modules))
        owners = {
            parameter: value
            for _, value in found
            if issubclass(type(value), nn.Module)
            for parameter in value.parameters(recurse=False)
        }
        known = {*model.parameters(), *self._watched}
        for path, value in found:
            if not issubclass(type(value), kind) or nn.parameter.is_lazy(value):
                continue
            if value.is_leaf and value.requires_grad and value not in known:
                name = ".".join(part for part in path.split(".") if part not in _HIDDEN).lstrip(".")
                self._watched[value] = name, owners.get(value), _total(value)

    def _is_optimized(self, tensor: Tensor) -> bool:
        """The objective or a hook may have an optimizer of its own."""
        step = self.step
        roots = {"own": step.state.optimizer, "objective": step.objective, "hooks": self.hooks}
        return any(
            parameter is tensor
            for _, value in reachable(roots)
            if issubclass(type(value), torch.optim.Optimizer)
            for parameter in optimized_parameters(value)
        )


def _total(tensor: Tensor) -> float:
    return tensor.detach().abs().nan_to_num().sum(dtype=torch.float64).item()
