"""The training loop. Everything else attaches to it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainrelay import tree
from trainrelay.data.training import DataPosition, StepBatches
from trainrelay.errors import RecipeError
from trainrelay.process import child
from trainrelay.recipe.schema import Recipe
from trainrelay.reproducibility.generators import HeldGenerators
from trainrelay.reproducibility.seeding import reseed
from trainrelay.training.device import DevicePrefetcher
from trainrelay.training.state import TrainState
from trainrelay.training.strategies.base import Strategy
from trainrelay.training.weighting import Shares, is_zoos, weight_method, weight_of, weighted

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

Action = Callable[[], None]


class Loop:
    def __init__(
        self, training: TrainState, objective: Any, recipe: Recipe, strategy: Strategy
    ) -> None:
        self.training, self.objective, self.strategy = training, objective, strategy
        self.seed, self.settings, self.batch_size = (
            recipe.seed,
            recipe.train,
            recipe.data.batch_size,
        )
        self.forward: Any = _compiled(training.model, recipe.train.compile)
        self.scaler = torch.GradScaler(
            training.device.type, enabled=self.settings.precision == "fp16"
        )
        self.weight = weight_method(objective)
        """None counts samples."""
        self.is_cut = recipe.train.accumulate * strategy.comm.world_size > 1
        self._feed = DevicePrefetcher(training.device)
        self.first_step = training.step
        self.place = DataPosition()
        self.generators = HeldGenerators({})
        self.losses: dict[str, Tensor] = {}

    def run(
        self, steps: Iterator[StepBatches], before: Sequence[Action], after: Sequence[Action]
    ) -> None:
        training = self.training
        # Walking the modules is slow, and needed only for parameters that the optimizer lacks.
        optimized = {each for group in training.optimizer.param_groups for each in group["params"]}
        has_others = self.settings.hooks or not optimized.issuperset(training.model.parameters())
        while not training.stopping:
            child.step = training.step + 1
            step = next(steps)
            training.batches = [self.on_device(batch) for batch in step.batches]
            # Before the hooks, which would not find the last gradients after a resume.
            if has_others:
                training.model.zero_grad()
            training.optimizer.zero_grad()
            for action in before:
                action()
            self._update(step)
            self.place, training.epoch = step.after, step.after.epoch
            training.step, training.metrics = training.step + 1, {}
            if self.is_at_end():
                training.stop()
            for action in after:
                action()

    def _update(self, step: StepBatches) -> None:
        training, optimizer, scaler = self.training, self.training.optimizer, self.scaler
        by_weight = self._by_weight(step) if self.weight and self.is_cut else None
        shares = by_weight or Shares(dict(enumerate(training.batches)), step.sizes, step.total)
        self.strategy.before_step(optimizer)
        self._backward(shares, step.total)
        self.strategy.before_update()
        if not by_weight and self._has_no_weight():
            optimizer.zero_grad(set_to_none=False)
            self.losses = {name: torch.zeros_like(loss) for name, loss in self.losses.items()}
        if self.settings.clip_norm:
            scaler.unscale_(optimizer)
            # Not the model's: any that the optimizer lacks still have scaled gradients.
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self.settings.clip_norm)
        scaler.step(optimizer)
        scaler.update()
        loss = self.strategy.after_update(self.losses["loss"], sum(shares.weights) / shares.total)
        training.loss = self.losses["loss"] = loss

    def _backward(self, shares: Shares, samples: int) -> None:
        training, count = self.training, len(shares.batches)
        self.losses, own = {}, sum(shares.weights)
        # The ranks' gradients are averaged, and their shares of the step may differ.
        scale = own * training.processes / shares.total
        for done, (number, batch) in enumerate(shares.batches.items()):
            reseed(self.seed, "forward", training.step, training.rank, number)
            with self.strategy.micro_batch(is_last=done + 1 == count):
                losses = self.strategy.loss(partial(self._losses, batch, samples))
                if count > 1 and own:
                    part = shares.weights[done] / own
                    losses = {name: loss * part for name, loss in losses.items()}
                scaled = losses["loss"] if scale == 1 else losses["loss"] * scale
                self.scaler.scale(scaled).backward()
            for name, loss in losses.items():
                earlier = self.losses.get(name)
                self.losses[name] = loss.detach() if earlier is None else earlier + loss.detach()

    def _by_weight(self, step: StepBatches) -> Shares | None:
        assert self.weight is not None
        # Counting on the host does not wait for a GPU. A hook may have changed the batches, though.
        on_host = is_zoos(self.weight) and not self.settings.hooks
        counted = step.batches if on_host else self.training.batches
        counts = [weight_of(self.weight, batch) for batch in counted]
        return weighted(self.training.batches, step.sizes, counts, self.strategy)

    def _has_no_weight(self) -> bool:
        """For a step that was not weighted. The zoo's losses are 0 then, and need no look."""
        if self.weight is None or self.is_cut:
            return self.weight is not None
        if is_zoos(self.weight) or self.losses["loss"].isfinite():
            return False
        return not weight_of(self.weight, self.training.batches[0])

    def _losses(self, batch: Any, samples: int) -> dict[str, Tensor]:
        try:
            with self.autocast():
                return _with_gradient(named_losses(self.objective.loss(self.forward, batch)))
        except Exception as error:
            error.add_note(self._about(batch, samples))
            raise

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _DTYPES.get(self.settings.precision)
        return torch.autocast(self.training.device.type, dtype) if dtype else nullcontext()

    def _about(self, batch: Any, samples: int) -> str:
        note = f"The batch of data.train holds {tree.described(batch)}"
        if samples < self.batch_size:
            note += ". It is an epoch's short last batch, which data.drop_last: true leaves out"
        return note

    def is_at_end(self) -> bool:
        if self.settings.steps:
            return self.stage_step >= self.settings.steps
        return self.training.epoch >= (self.settings.last_epoch or 0)

    @property
    def stage_step(self) -> int:
        return self.training.step - self.first_step

    @property
    def finished_epoch(self) -> int | None:
        """The count of epochs, if the last step ended one."""
        return self.place.epoch if self.place.batch == 0 else None

    def state_dict(self) -> dict[str, Any]:
        model = self.training.model
        state = {
            "step": self.training.step,
            "place": self.place._asdict(),
            "finished": self.training.stopping,
            # A hook may read these before the next step.
            "loss": (self.training.loss.item(), self.training.loss.dtype),
            "metrics": self.training.metrics,
            # A hook may have changed these, and no state_dict holds them.
            "frozen": [name for name, each in model.named_parameters() if not each.requires_grad],
            "eval": [name for name, each in model.named_modules() if not each.training],
        }
        if moved := self.generators.moved():
            state["generators"] = {"processes": self.training.processes, "states": moved}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        training = self.training
        self.place = DataPosition(**state["place"])
        training.step, training.epoch = state["step"], self.place.epoch
        training.stopping, training.metrics = state["finished"], state["metrics"]
        loss, dtype = state["loss"]
        training.loss = torch.tensor(loss, dtype=dtype, device=training.device)
        frozen, in_eval = set(state["frozen"]), set(state["eval"])
        for name, parameter in training.model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, module in training.model.named_modules():
            module.training = name not in in_eval
        # Another number of ranks would all get rank 0's generators, and draw the same numbers.
        if (saved := state.get("generators")) and saved["processes"] == training.processes:
            self.generators.restore(saved["states"])

    def on_device(self, batch: Any) -> Any:
        batch = self._feed(batch)
        return tree.map_tensors(_channels_last, batch) if self.settings.channels_last else batch


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _compiled(model: torch.nn.Module, options: bool | dict[str, Any]) -> Any:
    if options is False:
        return model
    # Left to itself, torch.compile picks kernels by the shapes that the process has seen so far,
    # and a resumed process has seen others.
    torch._dynamo.config.recompile_limit = 64
    arguments: dict[str, Any] = {"dynamic": False} | ({} if options is True else options)
    return torch.compile(model, **arguments)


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


def _with_gradient(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    if not losses["loss"].requires_grad:
        raise RecipeError(
            "the objective's loss has no gradient: it was detached, or it depends on no parameter "
            "that trains"
        )
    return losses
