"""Each process holds its rows of the weights, the gradients and the optimizer's state."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from trainrelay import torch_compat, tree
from trainrelay.build import build_model
from trainrelay.data.validation import is_out_of_memory
from trainrelay.distributed import deferred
from trainrelay.distributed.dtensor import RowShare
from trainrelay.errors import Interrupted, RecipeError, headline
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.training.strategies.distributed import DistributedStrategy, RootModule

log = logging.getLogger(__name__)

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_NEGLIGIBLE_BYTES = 1 << 20
_BUILT_WHOLE = (
    "each process holds the whole model until it is sharded, since its constructor needs the "
    "weights' values: %s. Leave pretrained weights to warm_start"
)


class FSDPStrategy(DistributedStrategy):
    def build_model(self, builder: Builder) -> nn.Module:
        """Without its weights' values, if its constructor allows that."""
        recorder = deferred.Recorder(RowShare(self.comm.rank, self.comm.world_size))
        try:
            model = build_model(builder, recorder)
        except Interrupted:
            raise
        except Exception as error:
            problem = recorder.problem or f"it fails without them ({headline(error)})"
        else:
            if deferred.held_bytes(model) > max(_NEGLIGIBLE_BYTES, _size(model) / 2):
                log.warning(_BUILT_WHOLE, "it reads or computes them itself")
            return model
        model = build_model(builder)  # A fault of the model's own is raised here.
        log.warning(_BUILT_WHOLE, problem)
        return model

    def parallelize(self, builder: Builder, model: nn.Module) -> None:
        """The model gets its values and goes to the device block by block, so it need not fit."""
        self.set_model(builder, model)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 0:
                problem = f" is fsdp, which cannot shard {name}, a scalar; give it the shape (1,)"
                raise builder.error(("train", "strategy"), problem)
            parameter.data = parameter.data.contiguous()
        # A sharded module cannot be copied.
        self._copy = copy.deepcopy(model) if builder.recipe.train.ema else None
        world: Any = torch.distributed.group.WORLD
        mesh = DeviceMesh.from_group(world, self.device.type)
        self._roots = {each: _shard(each, mesh) for each in (model, self._copy) if each is not None}
        self.root, self.parameters = self._roots[model], dict.fromkeys(model.parameters())
        self._usage = _UsedParameters(self.root)
        self.broadcast_buffers()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.extra_parameters(optimizer):
            raise RecipeError(
                "the optimizer has parameters that are not the model's, which train.strategy: fsdp "
                "cannot train; move them into the model, or use ddp"
            )

    def before_update(self) -> None:
        """FSDP gives zeros to what no rank used, and weight decay would act on those."""
        used = self.comm.all_reduce_max(*(each in self._usage.used for each in self.parameters))
        for parameter, is_used in zip(self.parameters, used, strict=True):
            if not is_used:
                parameter.grad = None
        self._usage.used.clear()

    @contextmanager
    def sharing_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RecipeError(
                "validation's batches do not fit on the device, and train.strategy: fsdp cannot "
                "halve them as it runs; set a smaller data.val_batch_size"
            ) from None

    def copy_model(self, model: nn.Module) -> nn.Module:
        assert self._copy is not None
        for own, broadcast in zip(self._copy.buffers(), model.buffers(), strict=True):
            own.copy_(broadcast)
        return self._copy

    def with_full_weights(self, model: nn.Module, work: Callable[[], None]) -> None:
        self._roots[model](work)

    def release(self, model: nn.Module) -> None:
        for unit in self._roots[model].modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()


STRATEGY = FSDPStrategy


class _UsedParameters:
    """The sharded parameters whose gathered form has had a gradient on this rank."""

    def __init__(self, root: nn.Module) -> None:
        self.used: set[Tensor] = set()
        self._watched: set[Tensor] = set()
        for unit in root.modules():
            if isinstance(unit, FSDPModule):
                unit.register_forward_pre_hook(partial(self._watch, list(unit.parameters())))

    def _watch(self, sharded: list[nn.Parameter], unit: nn.Module, _: Any) -> None:
        for own, whole in zip(sharded, unit.parameters(), strict=True):
            if whole is not own and whole.requires_grad and whole not in self._watched:
                self._watched.add(whole)
                whole.register_post_accumulate_grad_hook(lambda _, own=own: self.used.add(own))


def _size(model: nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters() if not nn.parameter.is_lazy(each))


def _shard(model: nn.Module, mesh: DeviceMesh) -> Any:
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    root: Any = RootModule(model)
    blocks = list(_blocks(model, getattr(model, "_no_split_modules", None)))
    for block in child.with_heartbeats(blocks):
        own = Counter(each for _, each in block.named_parameters(remove_duplicate=False))
        # Weights that are tied to others outside it stay with the root, which is always gathered.
        if own and all(uses[each] == count for each, count in own.items()):
            block.register_forward_hook(_without_views)
            deferred.materialize(block)
            fully_shard(block, mesh=mesh)
    deferred.materialize(root)
    fully_shard(root, mesh=mesh, reshard_after_forward=True)
    # Or a parameter that only some processes used in a step would garble the sums.
    if hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)
    return root


def _blocks(module: nn.Module, names: Collection[str] | None) -> Iterator[nn.Module]:
    """The modules that are gathered one at a time: those of the classes `names`, or in a list."""
    for each in module.children():
        listed = isinstance(module, _LISTS) and type(each) not in _LISTS
        is_block = listed if names is None else type(each).__name__ in names
        if is_block and type(each).forward is not nn.Module.forward:
            yield each
        else:
            yield from _blocks(each, names)


def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """A view that the next layer changes in place loses the hook that gathers for backward."""
    if not any(map(_is_view, tree.tensors(output))):
        return None
    return tree.map_tensors(lambda each: each.clone() if _is_view(each) else each, output)


def _is_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch_compat.view_base(tensor) is not None
