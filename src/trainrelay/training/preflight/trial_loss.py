"""Computes the objective's loss on trial, without dropout or batch statistics."""

import copy
import itertools
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainrelay.distributed.dtensor import is_distributed, local
from trainrelay.process import child
from trainrelay.reproducibility.copy_on_write import CopyOnWrite
from trainrelay.reproducibility.generators import generators_in, reseed_generators
from trainrelay.reproducibility.preserve import SMALL_BYTES, Undo, preserved, snapshot_tensor
from trainrelay.reproducibility.seeding import reseed
from trainrelay.training.loss_weights import call_weight
from trainrelay.training.train_step import TrainStep, named_losses

_DROPOUT_NAMES = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_DROPOUTS = {getattr(functional, name) for name in _DROPOUT_NAMES}
_GAUSSIAN = {torch.randn, torch.randn_like, Tensor.normal_}


class _LossConditions(NamedTuple):
    autocast: bool
    gradients: bool
    """Some losses differentiate the model themselves."""
    training: bool
    """A detector gives its losses only in training mode."""


class _CallObserver(TorchFunctionMode):
    """Turns off dropout and batch statistics that eval mode leaves on, and notes what runs."""

    def __init__(self) -> None:
        super().__init__()
        self.is_half = self.shuffles = self.communicates = False
        self.mutes_noise = False
        """Gaussian noise would hide a difference between two losses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func is functional.batch_norm:
            values, mean, variance = args
            if mean is None:
                like = values if kwargs["weight"] is None else kwargs["weight"]
                mean, variance = like.new_zeros(values.shape[1]), like.new_ones(values.shape[1])
            args, kwargs = (values, mean, variance), kwargs | {"training": False}
        self.shuffles |= func is torch.randperm
        module = str(getattr(func, "__module__", ""))
        if module.startswith("torch.distributed") or "c10d" in module:
            frames = (frame for frame, _ in traceback.walk_stack(None))
            self.communicates |= not any("/fsdp/" in each.f_code.co_filename for each in frames)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16):
            self.is_half = True
        if self.mutes_noise and func in _GAUSSIAN:
            result.detach().zero_()
        return result


class TrialLoss:
    """Every process makes the same calls with the same batches, and gets the same answers."""

    def __init__(
        self, step: TrainStep, model: nn.Module, objective: Any, writes: CopyOnWrite
    ) -> None:
        self.step, self.model, self.objective, self._writes = step, model, objective, writes
        self.conditions, self.observer = _LossConditions(False, False, False), _CallObserver()
        self.restore: Undo = lambda: None
        self._generators = generators_in({"model": model, "objective": objective})

    def find_conditions(self, batch: Any) -> bool:
        """Find the plainest conditions under which the loss can be computed, if there are any."""
        autocasts = {False, self.step.config.precision != "fp32"}
        for each in itertools.product(sorted(autocasts), (False, True), (False, True)):
            self.conditions, self.observer = _LossConditions(*each), _CallObserver()
            if self(batch, None, 0) is not None:
                # Only now, since what the first call draws may be kept in a cache for training.
                self.observer.mutes_noise = True
                return True
        return False

    def __call__(self, batch: Any, weight: Any, *position: int) -> tuple[float, float] | None:
        """The loss and the batch's weight, which is 1 without that method. None if either fails."""
        child.heartbeat()
        step, found = self.step, []
        # A loss may change its batch in place, and a batch may share the data set's memory.
        with suppress(Exception):
            batch = copy.deepcopy(batch)
        batch = step.to_device(batch)

        def compute() -> None:
            with suppress(Exception):  # If training fails alike, it says why.
                count = call_weight(weight, batch) if weight else 1.0
                found.append((self._loss(batch) if count else 0.0, count))

        reseed(step.recipe.seed, "trial", *position)
        reseed_generators(self._generators, step.recipe.seed, "trial", *position)
        for module in () if self.conditions.training else self.model.modules():
            module.training = False
        with torch.set_grad_enabled(self.conditions.gradients):
            step.strategy.with_full_weights(self.model, compute)
        self.restore()
        answers = step.strategy.comm.all_gather(found)
        return answers[0][0] if all(answers) else None

    def _loss(self, batch: Any) -> float:
        autocast = self.step.autocast() if self.conditions.autocast else nullcontext()
        with autocast, self._writes, self.observer:
            loss = named_losses(self.objective.loss(self.model, batch))["loss"]
        return float(loss.detach())


@contextmanager
def trial_loss(step: TrainStep) -> Iterator[TrialLoss | None]:
    model, objective = step.state.model, step.objective
    writes = CopyOnWrite()
    with ExitStack() as stack:
        stack.enter_context(preserved(model, objective, keep=partial(_keep_all, writes)))
        # What the user has compiled must not see the trial's shapes.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(step.strategy.release, model)
        modules = [each for each in (model, objective) if isinstance(each, nn.Module)]
        tensors = (tensor for each in modules for tensor in (*each.parameters(), *each.buffers()))
        lazy: list[Any] = list(filter(nn.parameter.is_lazy, tensors))
        if lazy:
            # Their first call draws their weights, and cannot be taken back.
            # A lazy buffer cannot copy itself.
            blanks = {id(t): type(t)(t.requires_grad, t.device, t.dtype) for t in lazy}
            try:
                model, objective = copy.deepcopy((model, objective), blanks)
            except (TypeError, RuntimeError, ValueError):
                yield None
                return
        trial = TrialLoss(step, model, objective, writes)
        with writes:
            _fill_zero_parameters(model)
        if model is step.state.model:
            trial.restore = stack.enter_context(preserved(model, objective, keep=_keep_state))
        yield trial


def _fill_zero_parameters(model: nn.Module) -> None:
    """With a last layer of zeros, every token has the same loss, however it is weighted."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
            values = local(parameter).data
            if not values.any():
                values.copy_(0.05 * torch.randn(values.shape, generator=generator, device="cpu"))


def _keep_all(writes: CopyOnWrite, tensor: Tensor) -> Undo:
    """A second copy of the weights may not fit. FSDP moves its shards out of `writes`' sight."""
    is_large = isinstance(tensor, nn.Parameter) and tensor.nbytes > SMALL_BYTES
    if not is_large or is_distributed(tensor):
        return snapshot_tensor(tensor)
    undo, trains, gradient = writes.watch(tensor), tensor.requires_grad, tensor.grad

    def restore() -> None:
        undo()
        tensor.requires_grad_(trains).grad = gradient

    return restore


def _keep_state(tensor: Tensor) -> Undo:
    """For restoring between two calls. The weights are too large, and are restored at the end."""
    return (lambda: None) if isinstance(tensor, nn.Parameter) else snapshot_tensor(tensor)
