"""Each process holds the whole model, and DistributedDataParallel averages the gradients."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainrelay.recipe.targets import Builder
from trainrelay.training.parallel.together import Root, Together


class Replicated(Together):
    _wrapper: DistributedDataParallel | None = None

    def place(self, builder: Builder, model: nn.Module) -> None:
        self.adopt(builder, model)
        super().place(builder, model)

    def attach(self, builder: Builder, optimizer: torch.optim.Optimizer) -> None:
        self._plain = Root(self.model, self.outsiders(optimizer))
        self._parameters = list(self._plain.parameters())
        self._trained: list[bool] = []
        self.follow_lead(self._parameters)  # in case they were drawn from no seeded generator

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        # DDP knows only the parameters that trained when it was made, and a hook may change that.
        trained = [each.requires_grad for each in self._parameters]
        if self._wrapper is None or trained != self._trained:
            if self._wrapper is not None:
                self._wrapper._remove_autograd_hooks()
            self._trained = trained
            self.root = self._wrapper = DistributedDataParallel(
                self._plain,
                broadcast_buffers=False,
                init_sync=False,
                # Without it, DDP lays its buckets out anew after a process's first step. That
                # changes the order of the sums, so a resumed run would round differently.
                find_unused_parameters=True,
            )
        return nullcontext() if is_last else self._wrapper.no_sync()
