"""Each process holds the whole model, and DistributedDataParallel averages the gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainrelay import torch_compat
from trainrelay.data.validation import is_out_of_memory
from trainrelay.recipe.code.builder import Builder
from trainrelay.training.strategies.distributed import DistributedStrategy, RootModule


class DDPStrategy(DistributedStrategy):
    root: DistributedDataParallel

    def parallelize(self, builder: Builder, model: nn.Module) -> None:
        self.set_model(builder, model)
        super().parallelize(builder, model)
        self._trained: list[int] = []
        self.broadcast_buffers(list(self.parameters))  # In case they came from no seeded generator.

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """DDP knows only the parameters that trained when it was made."""
        others = self.extra_parameters(optimizer)
        trained = [id(each) for each in (*self.parameters, *others) if each.requires_grad]
        if trained == self._trained:
            return
        if self._trained:
            torch_compat.remove_ddp_hooks(self.root)
        self._trained = trained
        self.root = DistributedDataParallel(
            RootModule(self.model, others),
            broadcast_buffers=False,
            init_sync=False,
            # Without it, DDP lays its buckets out anew after a process's first step. That
            # changes the order of the sums, so a resumed run would round differently.
            find_unused_parameters=True,
        )

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last else self.root.no_sync()

    @contextmanager
    def sharing_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self.comm.all_reduce_max(True)
            raise
        if any(self.comm.all_reduce_max(False)):
            raise torch.OutOfMemoryError("another training process is out of memory")


STRATEGY = DDPStrategy
