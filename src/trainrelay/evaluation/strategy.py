"""What evaluation needs to know of where a model's weights are."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from trainrelay.distributed.communicator import SINGLE_PROCESS


class InferenceStrategy:
    """For a whole model in one process. Training's strategies extend it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.comm = device, SINGLE_PROCESS

    def with_full_weights(self, model: nn.Module, work: Callable[[], None]) -> None:
        """Do `work`, which needs all the weights of `model` and no gradient."""
        work()

    def sharing_out_of_memory(self) -> AbstractContextManager[object]:
        """Wraps work that each rank does alone. If memory runs out on one rank, all ranks raise."""
        return nullcontext()
