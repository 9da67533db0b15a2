"""Computes the objective's metrics for a PyTorch model on the validation data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from trainrelay import tree
from trainrelay.data.validation import SpareBatch, ValidationData, within_memory
from trainrelay.distributed.communicator import SINGLE_PROCESS
from trainrelay.evaluation.scores import (
    Batch,
    Predictor,
    Scores,
    score_predictors,
    summable_metrics,
)
from trainrelay.recipe.schema import Recipe
from trainrelay.reproducibility.seeding import reseed

_COPIED_BYTES = 16 << 20


class InferenceStrategy:
    """Knows where a model's weights are: here, whole in one process. Training extends it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.comm = device, SINGLE_PROCESS

    def with_full_weights(self, model: nn.Module, work: Callable[[], None]) -> None:
        """Do `work`, which needs all the weights of `model` and no gradient."""
        work()

    def sharing_out_of_memory(self) -> AbstractContextManager[object]:
        """Wraps work that each rank does alone. If memory runs out on one rank, all ranks raise."""
        return nullcontext()


@dataclass
class Evaluator:
    recipe: Recipe
    data: ValidationData
    objective: Any
    strategy: InferenceStrategy
    workers: int = 0
    _loaders: dict[int, Iterable[Any]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.strategy.comm.world_size > 1:
            summable_metrics(self.objective.metrics())  # Refuse now, and not after a whole pass.

    def start_workers(self) -> None:
        """Fork the loader's workers early, while no other thread can hold a lock."""
        if self.workers:
            iter(self._loader())

    @torch.no_grad()
    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """In full precision, as the export will be, and with smaller batches if memory runs out."""
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            return within_memory(self.data, self.recipe, partial(self._evaluate, model))
        finally:
            for module, mode in modes:
                if module.training != mode:
                    module.train(mode)

    def _evaluate(self, model: nn.Module) -> dict[str, float]:
        strategy, comm, objective = self.strategy, self.strategy.comm, self.objective
        predictor = _ModelPredictor(model, objective, strategy)
        with strategy.sharing_out_of_memory():
            [scores] = score_predictors([predictor], self._batches(), objective, strategy.device)
        if comm.world_size > 1:
            scores.gather(comm)
        return comm.on_rank_zero(scores.compute)

    def _batches(self) -> Iterator[Batch]:
        comm = self.strategy.comm
        for index, loaded in enumerate(self._loader()):
            number, is_spare = index * comm.world_size + comm.rank, isinstance(loaded, SpareBatch)
            reseed(self.recipe.seed, "validate", number)
            yield Batch(number, loaded.batch, block=None) if is_spare else Batch(number, loaded)

    def _loader(self) -> Iterable[Any]:
        """Its workers are kept until the batch size changes."""
        if (size := self.data.batch_size) not in self._loaders:
            pin = self.strategy.device.type == "cuda"
            self._loaders = {size: self.data.batches(self.workers, pin, self.strategy.comm)}
        return self._loaders[size]


@dataclass
class _ModelPredictor(Predictor):
    model: nn.Module
    objective: Any
    strategy: InferenceStrategy

    def predict(self, batch: Batch) -> Any:
        args, kwargs = self.objective.inputs(batch.data)
        return tree.map_tensors(_unshared, self.model(*args, **kwargs))

    def score(self, batch: Batch, scores: Scores) -> None:
        batch = batch._replace(data=tree.to_device(batch.data, self.strategy.device))
        try:
            # The objective may call the model again as it scores.
            self.strategy.with_full_weights(self.model, partial(super().score, batch, scores))
        except Exception as error:
            error.add_note(f"The batch of data.val holds {tree.describe(batch.data)}")
            raise


def _unshared(output: torch.Tensor) -> torch.Tensor:
    """A model may reuse one buffer for its outputs, and some metrics keep what they are given.

    No metric can afford to keep the largest outputs, and a copy of those might not fit.
    """
    return output.clone() if output.numel() * output.itemsize <= _COPIED_BYTES else output
