"""The PyTorch model and its data: what every file is compared with."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainrelay import gpus, tree
from trainrelay.build import (
    build_model,
    build_objective,
    build_seeded,
    build_training_data,
    build_validation_data,
    with_lengths,
)
from trainrelay.checkpoint.restore import load_state
from trainrelay.data.validation import micro_batch_size, within_memory
from trainrelay.errors import DataError
from trainrelay.evaluation.evidence import device_of
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.copy_on_write import detach_cached_weights

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of a forward pass."""
Watcher = Callable[[Sequence[Tensor]], AbstractContextManager[Any]]
"""It is given the input tensors, and returns a context in which the forward pass runs."""

_CPU = torch.device("cpu")


class Row(NamedTuple):
    number: int
    sample: Any


class ReferenceModel:
    def __init__(
        self, builder: Builder, *, weights: Any, step: int, device: torch.device = _CPU
    ) -> None:
        """The model is as it was trained. Call `prepare` to get the one that is exported."""
        recipe = builder.recipe
        self.settings, self.device = recipe.export, device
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
        self.builder = builder.with_values(model=model)
        self.objective = build_objective(self.builder, _CPU)
        self.model: nn.Module = model.eval()

    @classmethod
    def untrained(cls, builder: Builder) -> Self:
        """It is prepared, and shows the structure of the inputs and outputs."""
        reference = cls(builder, weights=None, step=0)
        reference.prepare()
        return reference

    def prepare(self) -> None:
        """Apply `export.prepare`. Every file is compared with the model that results."""
        builder, model = self.builder, self.model
        prepared = build_seeded(builder, "export", "prepare", first=model)
        if prepared is not None and not isinstance(prepared, nn.Module):
            raise builder.error(("export", "prepare"), " should return a torch.nn.Module")
        self.model = (model if prepared is None else prepared).cpu().eval()
        detach_cached_weights(self.model)
        self.builder = builder.with_values(model=self.model)
        # This comes last, because the user's code may ask for TF32 as it is imported.
        gpus.turn_off_tf32()

    def fit_batches_in_memory(self) -> None:
        """Validation's batches are larger than training's micro-batches only if they fit."""
        recipe, data = self.builder.recipe, self.data
        if recipe.data.val_batch_size is None and data.batch_size > micro_batch_size(recipe):
            within_memory(data, recipe, lambda: self.outputs(self.inputs_of(next(self.groups()))))

    def groups(self, limit: int | None = None) -> Iterator[list[Row]]:
        """The rows of each validation batch, up to `limit` rows."""
        seen = 0
        for samples in child.with_heartbeats(self.data.groups()):
            taken = samples if limit is None else samples[: limit - seen]
            yield [Row(number, sample) for number, sample in enumerate(taken, seen)]
            seen += len(taken)
            if seen == limit:
                return
        if not seen:
            raise DataError("the validation data has no samples")

    def batch(self, rows: Sequence[Row]) -> Any:
        # A collate function may change its samples, and the gate uses a row many times.
        samples = [tree.map_tensors(lambda tensor: tensor, row.sample) for row in rows]
        return self.data.samples.collate(samples)

    def inputs(self, batch: Any) -> Inputs:
        args, kwargs = self.objective.inputs(batch)
        return tuple(args), dict(kwargs)

    def inputs_of(self, rows: Sequence[Row]) -> Inputs:
        return self.inputs(self.batch(rows))

    def outputs(self, inputs: Inputs, watcher: Watcher = nullcontext) -> Any:
        child.heartbeat()
        gpus.turn_off_tf32()  # again, since `export.files` and the processor are user code too
        outputs = call(self.model_on_device, tree.to_device(inputs, self.device), watcher)
        return tree.to_device(outputs, _CPU)

    def double_outputs(self, inputs: Inputs) -> list[Tensor]:
        """The outputs in double precision, or none if the model insists on float32 somewhere."""
        doubled = tree.map_tensors(lambda x: x.double() if x.is_floating_point() else x, inputs)
        try:
            return tree.tensors(call(self._double_model, doubled))
        except Exception:
            return []

    @cached_property
    def model_on_device(self) -> nn.Module:
        return self.model if self.device == _CPU else copy.deepcopy(self.model).to(self.device)

    @cached_property
    def _double_model(self) -> nn.Module:
        return copy.deepcopy(self.model).double()


@torch.no_grad()
def call(model: Callable[..., Any], inputs: Inputs, watcher: Watcher = nullcontext) -> Any:
    """Copies go in and come out: a model may write to its inputs, or answer in its own buffer."""
    args, kwargs = copies = tree.map_tensors(torch.clone, inputs)
    with watcher(tree.tensors(copies)):
        outputs = model(*args, **kwargs)
    return tree.map_tensors(torch.clone, outputs)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def nudged_outputs(model: nn.Module, inputs: Inputs, shares: Sequence[float]) -> Iterator[Any]:
    """The outputs with the weights moved at random by up to each share, and the opposite way."""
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
