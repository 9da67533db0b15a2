"""Where the model lives and how a step's gradients come together. This is one process's way."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn

from trainrelay.evaluation.strategy import InferenceStrategy
from trainrelay.recipe.code.builder import Builder

T = TypeVar("T")


class Strategy(InferenceStrategy):
    def in_turn(self, build: Callable[[], T]) -> T:
        """For what may download or unpack files that the other processes will use too."""
        return build()

    def place(self, builder: Builder, model: nn.Module) -> None:
        model.to(self.device)
        if builder.recipe.train.channels_last:
            model.to(memory_format=torch.channels_last)

    def twin(self, model: nn.Module) -> nn.Module:
        """A copy of the model that was placed."""
        return copy.deepcopy(model)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """After the hooks, which may have changed what trains."""

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        """Around one forward and backward pass."""
        return nullcontext()

    def loss(self, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """`compute` calls the model, and gives `loss` and its parts."""
        return compute()

    def add_up(self, number: float) -> float:
        """The sum over the processes."""
        return number

    def before_update(self) -> None:
        """The gradients are complete."""

    def after_update(self, loss: Tensor, share: float) -> Tensor:
        """The step's loss, from this process's mean over its `share` of the step."""
        return loss

    def release(self, model: nn.Module) -> None:
        """Drop the weights that an error inside `with_full_weights` may have left gathered."""
