"""One optimizer update: each micro-batch's forward and backward pass, clipping, and the step."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from trainrelay import torch_compat, tree
from trainrelay.data.training import StepBatches
from trainrelay.errors import RecipeError
from trainrelay.recipe.schema import Recipe
from trainrelay.reproducibility.seeding import reseed
from trainrelay.training import loss_weights
from trainrelay.training.device import DevicePrefetcher
from trainrelay.training.gradient_cache import GradientCache
from trainrelay.training.loss_weights import WeightedBatches, call_weight, is_from_zoo
from trainrelay.training.optimizer import clear_gradients, optimized_parameters
from trainrelay.training.state import TrainState
from trainrelay.training.strategies.base import Strategy

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class TrainStep:
    def __init__(
        self, state: TrainState, objective: Any, recipe: Recipe, strategy: Strategy
    ) -> None:
        self.state, self.objective, self.strategy = state, objective, strategy
        self.recipe, self.config = recipe, recipe.train
        self.scaler = torch.GradScaler(state.device.type, enabled=self.config.precision == "fp16")
        self._embeds = hasattr(objective, "whole_batch_loss")
        self.weight = None if self._embeds else loss_weights.find_weight_method(objective)
        """With None, each micro-batch counts by its number of samples."""
        has_parts = self.config.accumulate * state.processes > 1
        caches = has_parts and self._embeds and not self.config.local_loss
        self._cache = GradientCache(self) if caches else None
        self.cuts_batches = has_parts and not caches
        """Whether the loss is computed on parts of a batch."""
        self.hooks_change_batches = bool(self.config.hooks)
        self.losses: dict[str, Tensor] = {}
        """The last step's `loss` and its parts."""
        self._forward = _compile(state.model, self.config.compile)
        self._prefetcher = DevicePrefetcher(state.device)

    def to_device(self, batch: Any) -> Any:
        batch = self._prefetcher(batch)
        return tree.map_tensors(_channels_last, batch) if self.config.channels_last else batch

    def zero_grad(self) -> None:
        if self._optimizer_may_lack_parameters:
            self.state.model.zero_grad()
        clear_gradients(self.state.optimizer)

    def run(self, step: StepBatches) -> Tensor:
        """Train on `state.batches`, which hooks may have made of `step`. Returns the loss."""
        optimizer, scaler, strategy = self.state.optimizer, self.scaler, self.strategy
        by_weight = self._weigh(step)
        by_samples = WeightedBatches(dict(enumerate(self.state.batches)), step.sizes, step.total)
        batches = by_weight or by_samples
        strategy.before_step(optimizer)
        cache = self._cache
        losses = cache.backward(step.sizes) if cache else self._backward(batches, step.total)
        strategy.before_update()
        if not by_weight and self._has_zero_weight(losses["loss"]):
            optimizer.zero_grad(set_to_none=False)
            losses = {name: torch.zeros_like(loss) for name, loss in losses.items()}
        if self.config.clip_norm:
            scaler.unscale_(optimizer)
            # Not the model's parameters: any that the optimizer lacks still have scaled gradients.
            torch.nn.utils.clip_grad_norm_(optimized_parameters(optimizer), self.config.clip_norm)
        scaler.step(optimizer)
        scaler.update()
        losses["loss"] = strategy.after_update(losses["loss"], sum(batches.weights) / batches.total)
        self.losses = losses
        return losses["loss"]

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _DTYPES.get(self.config.precision)
        return torch.autocast(self.state.device.type, dtype) if dtype else nullcontext()

    def seed_forward(self, number: int) -> None:
        """Before this rank's micro-batch `number` goes through the model."""
        reseed(self.recipe.seed, "forward", self.state.step, self.state.rank, number)

    def embed(self, batch: Any) -> Any:
        """The objective's embeddings, in single precision at least, as their loss needs them."""
        with self.autocast():
            embedded = self.objective.embed(self._forward, batch)
        if others := [leaf for _, leaf in tree.leaves(embedded) if not isinstance(leaf, Tensor)]:
            found = type(others[0]).__name__
            raise RecipeError(f"the objective's embed should give only tensors, and not {found}")
        return tree.map_tensors(lambda t: t.float() if t.dtype in _DTYPES.values() else t, embedded)

    def whole_batch_losses(self, embedded: Any) -> dict[str, Tensor]:
        return _checked(named_losses(self.objective.whole_batch_loss(embedded)))

    @cached_property
    def _optimizer_may_lack_parameters(self) -> bool:
        """Walking the modules in every step is slow, and only such parameters need it."""
        optimized = set(optimized_parameters(self.state.optimizer))
        return bool(self.config.hooks) or not optimized.issuperset(self.state.model.parameters())

    def _weigh(self, step: StepBatches) -> WeightedBatches | None:
        if not (self.weight and self.cuts_batches):
            return None
        # Counting on the host does not wait for a GPU. A hook may have changed the batches, though.
        on_host = is_from_zoo(self.weight) and not self.hooks_change_batches
        counted = step.batches if on_host else self.state.batches
        counts = [call_weight(self.weight, batch) for batch in counted]
        return loss_weights.weigh_batches(self.state.batches, step.sizes, counts, self.strategy)

    def _backward(self, batches: WeightedBatches, samples: int) -> dict[str, Tensor]:
        state, count, own_weight = self.state, len(batches.by_number), sum(batches.weights)
        # The ranks' gradients are averaged, and their shares of the step may differ.
        scale = own_weight * state.processes / batches.total
        totals: dict[str, Tensor] = {}
        for done, (number, batch) in enumerate(batches.by_number.items()):
            self.seed_forward(number)
            with self.strategy.micro_batch(is_last=done + 1 == count):
                losses = self.strategy.forward(partial(self._compute_losses, batch, samples))
                if count > 1 and own_weight:
                    share = batches.weights[done] / own_weight
                    losses = {name: loss * share for name, loss in losses.items()}
                scaled = losses["loss"] if scale == 1 else losses["loss"] * scale
                self.scaler.scale(scaled).backward()
            for name, loss in losses.items():
                totals[name] = totals[name] + loss.detach() if name in totals else loss.detach()
        return totals

    def _has_zero_weight(self, loss: Tensor) -> bool:
        """For a step that `_weigh` did not weigh. The zoo's losses are already 0 at weight 0."""
        if self.weight is None or self.cuts_batches:
            return self.weight is not None
        if is_from_zoo(self.weight) or loss.isfinite():
            return False
        return not call_weight(self.weight, self.state.batches[0])

    def _compute_losses(self, batch: Any, samples: int) -> dict[str, Tensor]:
        try:
            if self._embeds:
                return self.whole_batch_losses(self.embed(batch))
            with self.autocast():
                return _checked(named_losses(self.objective.loss(self._forward, batch)))
        except Exception as error:
            note = f"The batch of data.train holds {tree.describe(batch)}"
            if samples < self.recipe.data.batch_size:
                note += ". It is an epoch's short last batch, which data.drop_last: true leaves out"
            error.add_note(note)
            raise


def named_losses(loss: Any) -> dict[str, Tensor]:
    """`loss` and its parts. A mapping without the key `loss` is summed."""
    if isinstance(loss, Tensor) and loss.ndim == 0:
        return {"loss": loss}
    losses = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
    if "loss" not in losses:
        losses["loss"] = sum(losses.values())
    if not isinstance(losses["loss"], Tensor) or losses["loss"].numel() != 1:
        found = getattr(losses["loss"], "shape", type(losses["loss"]).__name__)
        raise RecipeError(f"the objective's loss should be a tensor of one value, not {found}")
    return {
        name: torch.as_tensor(value).reshape(())
        for name, value in losses.items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def _checked(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    if not losses["loss"].requires_grad:
        raise RecipeError(
            "the objective's loss has no gradient: it was detached, or it depends on no "
            "parameter that trains"
        )
    return losses


def _channels_last(tensor: Tensor) -> Tensor:
    if tensor.ndim != 4 or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor
    # Unlike `contiguous`, `clone` keeps the type of a tv_tensor.
    return tensor.clone(memory_format=torch.channels_last)


def _compile(model: torch.nn.Module, options: bool | dict[str, Any]) -> Any:
    if options is False:
        return model
    # Left to itself, torch.compile picks kernels by the shapes that the process has seen so far,
    # and a resumed process has seen others.
    torch_compat.set_recompile_limit(64)
    arguments: dict[str, Any] = {"dynamic": False} | ({} if options is True else options)
    return torch.compile(model, **arguments)
