"""What a strategy does for the loop, and how the recipe's choice is started.

To add one, write `NAME.py` here with a `STRATEGY`, and list NAME in the recipe's `train.strategy`.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

import torch
from torch import Tensor, nn

from trainrelay.build import build_model
from trainrelay.distributed.communicator import RankInfo
from trainrelay.distributed.process_group import init_process_group
from trainrelay.evaluation.evaluator import InferenceStrategy
from trainrelay.recipe.code.builder import Builder


class Strategy(InferenceStrategy):
    """Places the model and combines a step's gradients. This base class is for one process."""

    def rank_zero_first(self) -> AbstractContextManager[object]:
        """Wraps what may download or unpack files that the other processes will use too."""
        return nullcontext()

    def build_model(self, builder: Builder) -> nn.Module:
        """The model that `parallelize` will be given, once it has its initial weights."""
        return build_model(builder)

    def parallelize(self, builder: Builder, model: nn.Module) -> None:
        model.to(self.device)
        if builder.recipe.train.channels_last:
            model.to(memory_format=torch.channels_last)

    def copy_model(self, model: nn.Module) -> nn.Module:
        """A copy of the model that `parallelize` was given, for the EMA."""
        return copy.deepcopy(model)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Runs after the hooks, which may have changed what trains."""

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        """Wraps one forward and backward pass."""
        return nullcontext()

    def forward(self, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """`compute` calls the model, and gives `loss` and its parts."""
        return compute()

    def before_update(self) -> None:
        """The gradients are complete."""

    def after_update(self, loss: Tensor, share: float) -> Tensor:
        """The step's loss, from this process's mean over its `share` of the step."""
        return loss

    def release(self, model: nn.Module) -> None:
        """Drop the weights that an error inside `with_full_weights` may have left gathered."""


def start_strategy(name: str, device: torch.device, rank: RankInfo) -> Strategy:
    if rank.world_size == 1:
        return Strategy(device)
    init_process_group(rank, device)
    # Imported only now, because that is slow and one process has no use for it.
    strategy: Strategy = import_module(f"{__package__}.{name}").STRATEGY(device, rank)
    return strategy
