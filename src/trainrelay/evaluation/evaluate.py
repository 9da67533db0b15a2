"""The validation data, and the objective's metrics on it. Training and the gate share both."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, islice, starmap
from typing import Any, NamedTuple

import torch

from trainrelay import tree
from trainrelay.data.loading import Samples, dealt, mapped, streamed
from trainrelay.distributed.communicator import SINGLE_PROCESS, Communicator
from trainrelay.errors import DataError, RecipeError
from trainrelay.evaluation import distributed_metrics as parallel_metrics
from trainrelay.process import child
from trainrelay.reproducibility.seeding import reseed
from trainrelay.training.strategies.base import Strategy

_COPIED_BYTES = 16 << 20


class _Spare(NamedTuple):
    """Another rank scores this batch. Here it only goes through the model."""

    batch: Any


class ValidationData:
    """The same batches in the same order on every pass, random augmentation included."""

    def __init__(self, samples: Samples, size: int) -> None:
        self.samples, self.size = samples, size
        rewinds = samples.is_stream and hasattr(samples.dataset, "state_dict")
        self._start = copy.deepcopy(samples.dataset.state_dict()) if rewinds else None

    def groups(self) -> Iterable[list[Any]]:
        """The samples of each batch, not yet collated."""
        return streamed(self._groups, workers=0, pin=False)

    def batches(
        self, workers: int = 0, pin: bool = False, comm: Communicator = SINGLE_PROCESS
    ) -> Iterable[Any]:
        """This rank's, which is every batch for one process."""

        def collated(group: list[Any], is_spare: bool) -> Any:
            batch = self.samples.collate(group)
            return _Spare(batch) if is_spare else batch

        if self.samples.is_stream:
            # Not in a worker: it would read ahead, and the next pass could start from there.
            return streamed(lambda: starmap(collated, dealt(self._groups(), comm)), 0, pin=False)
        jobs = list(dealt(self._starts(), comm))

        def load(job: tuple[int, bool]) -> Any:
            return self.samples.collating(lambda: collated(self._group(job[0]), job[1]))

        return mapped(load, jobs, workers, pin)

    def _starts(self) -> range:
        return range(0, len(self.samples.dataset), self.size)

    def _group(self, start: int) -> list[Any]:
        self.samples.seek(0, start)
        return self.samples.fetch(range(start, min(start + self.size, len(self.samples.dataset))))

    def _groups(self) -> Iterator[list[Any]]:
        if not self.samples.is_stream:
            yield from map(self._group, self._starts())
            return
        self.samples.seek(0)
        if self._start is not None:
            self.samples.dataset.load_state_dict(copy.deepcopy(self._start))
        items = iter(self.samples.dataset)
        for start in count(0, self.size):
            self.samples.seek(0, start)
            if not (group := list(islice(items, self.size))):
                return
            yield group


class Scores:
    """The objective's metrics over one pass."""

    def __init__(self, objective: Any, device: torch.device) -> None:
        self.objective = objective
        self.metrics = {name: metric.to(device) for name, metric in objective.metrics().items()}
        self.batches = 0
        for metric in self.metrics.values():
            metric.reset()

    def add(self, outputs: Any, batch: Any) -> None:
        self.objective.score(self.metrics, outputs, batch)
        self.batches += 1

    def compute(self) -> dict[str, float]:
        if not self.batches:
            raise DataError("data.val has no samples")
        values: dict[str, Any] = {}
        for name, metric in self.metrics.items():
            value = metric.compute()
            values |= value if isinstance(value, dict) else {name: value}
        for name, value in values.items():
            if (size := torch.as_tensor(value).numel()) != 1:
                raise RecipeError(f"the objective's metric {name} has {size} values, not one")
        return {name: float(value) for name, value in values.items()}


def figures(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


@torch.no_grad()
def evaluate(
    model: torch.nn.Module,
    objective: Any,
    batches: Iterable[Any],
    device: torch.device,
    seed: int,
    strategy: Strategy | None = None,
) -> dict[str, float]:
    """In full precision, as the export will be. Each module gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    strategy, scores = strategy or Strategy(device), Scores(objective, device)
    comm = strategy.comm
    shared = parallel_metrics.keep_local(scores.metrics) if comm.world_size > 1 else []

    def score(loaded: Any) -> None:
        is_spare = isinstance(loaded, _Spare)
        batch = tree.to_device(loaded.batch if is_spare else loaded, device)
        try:
            args, kwargs = objective.inputs(batch)
            outputs = model(*args, **kwargs)
            if not is_spare:
                scores.add(tree.map_tensors(_unshared, outputs), batch)
        except Exception as error:
            error.add_note(f"The batch of data.val holds {tree.described(batch)}")
            raise

    try:
        with strategy.sharing_out_of_memory():
            for number, loaded in enumerate(child.beating(batches)):
                reseed(seed, "validate", number * comm.world_size + comm.rank)
                strategy.using(model, partial(score, loaded))
    finally:
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)
    if shared:
        parallel_metrics.merge(shared, scores.batches > 0, comm, device)
    return comm.on_rank_zero(scores.compute)


def _unshared(output: torch.Tensor) -> torch.Tensor:
    """A model may answer in a buffer that it keeps, and a rank correlation keeps the answer.

    No metric can afford to keep the largest outputs, and a copy of those might not fit.
    """
    return output.clone() if output.numel() * output.itemsize <= _COPIED_BYTES else output
