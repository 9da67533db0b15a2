"""What DDP and FSDP have in common."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainrelay import torch_compat
from trainrelay.distributed.communicator import RankInfo
from trainrelay.distributed.process_group import GlooCommunicator
from trainrelay.recipe.code.builder import Builder
from trainrelay.training.optimizer import optimized_parameters
from trainrelay.training.strategies.base import Strategy

_BROADCAST_BYTES = 64 << 20


class RootModule(nn.Module):
    """What torch wraps. The objective gets the plain model, and may call any method of it."""

    def __init__(self, model: nn.Module, others: Iterable[nn.Parameter] = ()) -> None:
        super().__init__()
        self.model, self.others = model, nn.ParameterList(others)

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class DistributedStrategy(Strategy):
    model: nn.Module
    root: nn.Module

    def __init__(self, device: torch.device, rank: RankInfo) -> None:
        super().__init__(device)
        self.comm = GlooCommunicator()
        self._turn = 0 if rank.global_rank == 0 else 1 if rank.local_rank == 0 else 2
        self._buffers: list[tuple[nn.Module, str]] = []

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """Rank 0, then one process on each other machine, and then the rest."""
        for _ in range(self._turn):
            self.comm.all_reduce_max(0)
        yield
        for _ in range(self._turn, 2):
            self.comm.all_reduce_max(0)

    def set_model(self, builder: Builder, model: nn.Module) -> None:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                problem = f": {name} is lazy, and several processes need its shape from the start"
                raise builder.error(("model",), f"{problem}; call the model once as it is built")
        saved = {id(each) for each in model.state_dict(keep_vars=True).values()}
        self.model, self.parameters = model, dict.fromkeys(model.parameters())
        self._buffers = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in saved
        ]

    def extra_parameters(self, optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
        """The optimizer's parameters that are not the model's."""
        return [each for each in optimized_parameters(optimizer) if each not in self.parameters]

    def forward(self, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}

        def work() -> Tensor:
            losses.update(compute())
            # Only this, or torch would wait for the gradients of a part that is merely shown.
            return losses["loss"].clone()

        losses["loss"] = self.root(work)
        return losses

    def after_update(self, loss: Tensor, share: float) -> Tensor:
        self.broadcast_buffers()
        total = loss.float() * share
        dist.all_reduce(total)
        return total.to(loss.dtype)

    def broadcast_buffers(self, more: Sequence[Tensor] = ()) -> None:
        """Batch statistics are rank 0's in every process, so that they are saved once."""
        if tensors := [*(getattr(module, name) for module, name in self._buffers), *more]:
            detached = [each.detach() for each in tensors]
            torch_compat.broadcast_coalesced(detached, _BROADCAST_BYTES)
