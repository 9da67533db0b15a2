"""The PyTorch model and its data: what every file is compared with."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainrelay import tree
from trainrelay.build import (
    build_model,
    build_objective,
    build_seeded,
    build_training_data,
    build_validation_data,
    with_lengths,
)
from trainrelay.checkpoint.restore import load_state
from trainrelay.errors import DataError
from trainrelay.evaluation.evidence import device_of
from trainrelay.export.signature.interface import Inputs, Watch, call, unwatched
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.side_effects import detach_cached

_CPU = torch.device("cpu")


class Row(NamedTuple):
    number: int
    sample: Any


class ReferenceModel:
    def __init__(
        self,
        builder: Builder,
        weights: Any,
        step: int,
        device: torch.device = _CPU,
        before_prepare: Callable[["ReferenceModel"], None] = lambda _: None,
    ) -> None:
        self.builder, self.settings, self.device = builder, builder.recipe.export, device
        recipe = builder.recipe
        # PyTorch's fused attention zeroes padded positions, and cannot be exported.
        torch.backends.mha.set_fastpath_enabled(False)
        arguments = str([recipe.model.args, recipe.objective.args])
        if "$total_steps" in arguments or "$steps_per_epoch" in arguments:
            builder = with_lengths(builder, build_training_data(builder))
        self.data = build_validation_data(builder, "val" if recipe.data.val else "train")
        self.data.batch_size = self.settings.batch_size or self.data.batch_size
        model = build_model(builder)
        if weights is not None:
            load_state({"model": model}, {"model": weights}, step)
        builder = builder.with_values(model=model)
        self.objective = build_objective(builder, _CPU)
        self.model: nn.Module = model.eval()
        before_prepare(self)
        prepared = build_seeded(builder, "export", "prepare", first=model)
        if prepared is not None and not isinstance(prepared, nn.Module):
            raise builder.error(("export", "prepare"), " should return a torch.nn.Module")
        self.model = (model if prepared is None else prepared).cpu().eval()
        detach_cached(self.model)
        self.builder = builder.with_values(model=self.model)
        # Only now, because the user's code may ask for TF32 as it is imported.
        torch.backends.cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")

    def groups(self, limit: int | None = None) -> Iterator[list[Row]]:
        """The rows of each validation batch, up to `limit` rows."""
        numbers = itertools.count()
        seen = 0
        for samples in child.with_heartbeats(self.data.groups()):
            taken = samples if limit is None else samples[: limit - seen]
            yield [Row(next(numbers), sample) for sample in taken]
            seen += len(taken)
            if seen == limit:
                return
        if not seen:
            raise DataError("the validation data has no samples")

    def batch(self, rows: Sequence[Row]) -> Any:
        # A collate function may change its samples, and the gate uses a row many times.
        return self.data.samples.collate([tree.map_tensors(_same, row.sample) for row in rows])

    def inputs(self, batch: Any) -> Inputs:
        args, kwargs = self.objective.inputs(batch)
        return tuple(args), dict(kwargs)

    def inputs_of(self, rows: Sequence[Row]) -> Inputs:
        return self.inputs(self.batch(rows))

    def outputs(self, inputs: Inputs, watch: Watch = unwatched) -> Any:
        child.heartbeat()
        return tree.to_device(call(self._placed, tree.to_device(inputs, self.device), watch), _CPU)

    def exact_outputs(self, inputs: Inputs) -> list[Tensor] | None:
        """In double precision, which shows how much of a difference is PyTorch's own rounding."""
        try:
            return tree.tensors(call(self._doubled, tree.map_tensors(_double, inputs)))
        except Exception:  # the model insists on float32 somewhere
            return None

    def nudged_outputs(self, inputs: Inputs, shares: Sequence[float]) -> Iterator[Any]:
        return nudged_outputs(self._placed, inputs, shares)

    def described(self, name: str) -> Any:
        """`export.classes` or `export.preprocessing`, or else the data set's."""
        written = getattr(self.settings, name)
        if written is None:
            return self.data.samples.attribute(name)
        return self.builder.value("export", name, written=written)

    @cached_property
    def _placed(self) -> nn.Module:
        return self.model if self.device == _CPU else copy.deepcopy(self.model).to(self.device)

    @cached_property
    def _doubled(self) -> nn.Module:
        return copy.deepcopy(self.model).double()


def nudged_outputs(model: nn.Module, inputs: Inputs, shares: Sequence[float]) -> Iterator[Any]:
    """For each share, with the weights moved at random by up to that, and the opposite way."""
    placed = tree.to_device(inputs, device_of(model))
    for (seed, share), sign in itertools.product(enumerate(shares), (1, -1)):
        child.heartbeat()
        generator = torch.Generator(device_of(model)).manual_seed(seed)
        weights = {
            name: each.detach()
            * torch.empty_like(each).uniform_(-1, 1, generator=generator).mul(sign * share).add(1)
            for name, each in model.named_parameters()
            if each.is_floating_point()
        }
        try:
            outputs = call(partial(_with_weights, model, weights), placed)
        except Exception:  # a module that is already compiled keeps its own weights
            return
        yield tree.to_device(outputs, _CPU)


def _with_weights(model: nn.Module, weights: dict[str, Tensor], /, *args: Any, **kw: Any) -> Any:
    return torch.func.functional_call(model, weights, args, kw)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _double(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
