"""The validation data, in the same batches on every pass.

Its batches are whole whatever `train.accumulate` is, unless they do not fit in memory.
"""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice, starmap
from typing import Any, NamedTuple, TypeVar

import torch

from trainrelay.data.loading import SeededSamples, map_in_workers, shard_by_rank, stream_in_worker
from trainrelay.distributed.communicator import SINGLE_PROCESS, Communicator
from trainrelay.recipe.schema import Recipe

T = TypeVar("T")

log = logging.getLogger(__name__)


class SpareBatch(NamedTuple):
    """Another rank scores this batch. Here it only goes through the model."""

    batch: Any


class ValidationData:
    """The same batches in the same order on every pass, random augmentation included."""

    def __init__(self, samples: SeededSamples, batch_size: int) -> None:
        self.samples, self.batch_size = samples, batch_size
        rewinds = samples.is_stream and hasattr(samples.dataset, "state_dict")
        self._start = copy.deepcopy(samples.dataset.state_dict()) if rewinds else None

    def groups(self) -> Iterable[list[Any]]:
        """The samples of each batch, not yet collated."""
        return stream_in_worker(self._groups)

    def batches(
        self, workers: int = 0, pin: bool = False, comm: Communicator = SINGLE_PROCESS
    ) -> Iterable[Any]:
        """This rank's batches, which for a single process are all of them."""

        def collated(group: list[Any], is_spare: bool) -> Any:
            batch = self.samples.collate(group)
            return SpareBatch(batch) if is_spare else batch

        if self.samples.is_stream:
            # Not in a worker: it would read ahead, and the next pass could start from there.
            return stream_in_worker(lambda: starmap(collated, shard_by_rank(self._groups(), comm)))
        jobs = list(shard_by_rank(self._starts(), comm))

        def load(job: tuple[int, bool]) -> Any:
            return self.samples.load_collated(lambda: collated(self._group(job[0]), job[1]))

        return map_in_workers(load, jobs, workers, pin)

    def _starts(self) -> range:
        return range(0, len(self.samples.dataset), self.batch_size)

    def _group(self, start: int) -> list[Any]:
        self.samples.seek(0, start)
        end = min(start + self.batch_size, len(self.samples.dataset))
        return self.samples.fetch(range(start, end))

    def _groups(self) -> Iterator[list[Any]]:
        if not self.samples.is_stream:
            yield from map(self._group, self._starts())
            return
        self.samples.seek(0)
        if self._start is not None:
            self.samples.dataset.load_state_dict(copy.deepcopy(self._start))
        items = self.samples.iterate()
        for start in count(0, self.batch_size):
            self.samples.seek(0, start)
            if not (group := list(islice(items, self.batch_size))):
                return
            yield group


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in str(error)
        for words in ("out of memory", "can't allocate memory", "to allocate memory")
    )


def micro_batch_size(recipe: Recipe) -> int:
    """This many samples are known to fit in memory, even with their gradients."""
    return max(1, recipe.data.batch_size // (recipe.train.accumulate * recipe.train.processes))


def validation_batch_size(recipe: Recipe) -> int:
    """The size that validation tries first."""
    train = recipe.train
    # FSDP's ranks cannot go on once one has run out of memory in the middle of a forward pass.
    is_tight = train.strategy == "fsdp" and train.processes > 1 and torch.cuda.is_initialized()
    if is_tight and not train.local_loss:
        return recipe.data.val_batch_size or micro_batch_size(recipe)
    return recipe.val_batch_size


def within_memory(data: ValidationData, recipe: Recipe, work: Callable[[], T]) -> T:
    """The result of `work`, which reads `data`. While memory runs out, its batches are halved."""
    least = recipe.data.val_batch_size or micro_batch_size(recipe)
    while True:
        try:
            return work()
        except Exception as error:
            if data.batch_size <= least or not is_out_of_memory(error):
                raise
        size, data.batch_size = data.batch_size, max(least, data.batch_size // 2)
        log.info("validation batches of %d do not fit in memory; trying %d", size, data.batch_size)
