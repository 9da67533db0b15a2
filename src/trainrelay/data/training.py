"""Which samples make up each step of a stage."""

import copy
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from trainrelay.data import loading
from trainrelay.data.loading import SeededSamples
from trainrelay.data.shards.merge import ShardMerger, is_merger_state
from trainrelay.data.shards.packing import Packed, unpack
from trainrelay.distributed.communicator import SINGLE_PROCESS, Communicator
from trainrelay.errors import DataError
from trainrelay.process import child
from trainrelay.recipe.schema import Recipe
from trainrelay.reproducibility.generators import generators_in, reseed_generators
from trainrelay.reproducibility.seeding import reseed, seed_for
from trainrelay.reproducibility.threads import one_thread

log = logging.getLogger(__name__)

# A sampler without a length that passes over the data this often is taken for an endless one.
_MOST_PASSES = 100
_BURST_SECONDS = 0.002


class DataPosition(NamedTuple):
    """Where the next step's samples are. It is all that a resume needs of the data."""

    epoch: int = 0
    batch: int = 0
    stream: Any = None
    """An iterable data set's own state."""


class StepBatches(NamedTuple):
    batches: list[Any]
    """One for each micro-batch."""
    sizes: list[int]
    """The samples in each. It is 0 for a spare, which only keeps this rank in step."""
    next_position: DataPosition
    total: int
    """The samples of all ranks."""


class _PackedStep(NamedTuple):
    parts: list[tuple[Sequence[int], list[Packed]]]
    """This rank's micro-batches, each with the position that seeds its collation."""
    sizes: list[int]
    total: int


class TrainingData:
    def __init__(
        self,
        samples: SeededSamples,
        sampler: Any,
        recipe: Recipe,
        comm: Communicator = SINGLE_PROCESS,
    ) -> None:
        self.samples, self.sampler, self.comm = samples, sampler, comm
        self.batch_size, self.drop_last = recipe.data.batch_size, recipe.data.drop_last
        self.micro_batches = recipe.train.accumulate * comm.world_size
        self.workers, self._config = recipe.data.workers, recipe.data
        # A hook or an objective may change the data set, and a collate function may reuse a tensor.
        has_own_objective = not recipe.objective.target.startswith("trainrelay.")
        self._may_load_early = not (recipe.train.hooks or has_own_objective or recipe.data.collate)
        self.starts_by_shards = True
        """False if the stage has begun, or if the run began on the single reader of streams."""
        self._sampler_generators = generators_in(
            {"sampler": sampler}, enters=lambda value: value is not samples.dataset
        )
        if samples.length == 0:
            raise DataError("data.train has no samples")
        length = samples.length if sampler is None else loading.length_of(sampler)
        self.steps_per_epoch = None if length is None else self._steps_in(length)

    def steps(self, start: DataPosition, pin: bool = False) -> Iterator[StepBatches]:
        """Every step from `start` on, without end."""
        if not self.samples.is_stream:
            if self._may_load_early and not self.workers and self.samples.is_plain:
                return self._in_bursts(self._jobs(start))
            return iter(loading.map_in_workers(self._load, self._jobs(start), self.workers, pin))
        can_shard = self.samples.has_shards and self._config.open_shards > 0
        if is_merger_state(start.stream) or (can_shard and self.starts_by_shards):
            return self._sharded_steps(start, pin)
        if can_shard:
            log.info("this run began with one worker reading data.train, and finishes that way")
        elif self.workers > 1 and not self.samples.has_shards:
            log.info(
                "data.train is iterable, so one worker reads it, which keeps its order fixed; "
                "all workers can read one that has num_shards and shard(num_shards, index)"
            )
        if start.batch and start.stream is None:
            log.info(
                "data.train is iterable and has saved no state_dict, so it resumes by replay: "
                "%d batches are read again",
                start.batch,
            )
        steps = iter(loading.stream_in_worker(lambda: self._stream(start), self.workers, pin))
        return filter(None, child.with_heartbeats(steps))

    def _steps_in(self, samples: int) -> int:
        size = self.batch_size
        if steps := samples // size if self.drop_last else math.ceil(samples / size):
            return steps
        source = "data.train has" if self.sampler is None else "data.sampler gave"
        too_few = f", fewer than a batch of {size}, and drop_last is set" if samples else ""
        raise DataError(f"{source} {samples} samples{too_few}")

    def order(self, epoch: int) -> Any:
        """The indices of an epoch's samples."""
        seed, purpose = self.samples.seed, f"{self.samples.purpose} order"
        length = self.samples.length or 0
        if self.sampler is None:
            # Unlike a Generator's, RandomState's numbers are the same in every NumPy release.
            generator = np.random.RandomState(seed_for(seed, purpose, "numpy", epoch))
            return generator.permutation(length)
        reseed(seed, purpose, epoch)
        reseed_generators(self._sampler_generators, seed, purpose, epoch)
        own_seed = seed_for(seed, purpose, "sampler", epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        if hasattr(self.sampler, "reseed"):
            self.sampler.reseed(own_seed)
        if isinstance(getattr(self.sampler, "generator", None), torch.Generator):
            self.sampler.generator.manual_seed(own_seed)
        most = None if self.steps_per_epoch else _MOST_PASSES * length
        with one_thread():
            order = list(itertools.islice(self.sampler, most))
        if len(order) == most:
            raise DataError("data.sampler does not end; it should give the indices of one epoch")
        return order

    def _jobs(self, start: DataPosition) -> Iterator[tuple[DataPosition, Any, bool]]:
        """Each step's position, its indices, and whether it ends the epoch."""
        for epoch in itertools.count(start.epoch):
            order = self.order(epoch)
            steps = self._steps_in(len(order))
            for batch in range(start.batch if epoch == start.epoch else 0, steps):
                indices = order[batch * self.batch_size : (batch + 1) * self.batch_size]
                yield DataPosition(epoch, batch), indices, batch + 1 == steps

    def _in_bursts(self, jobs: Iterator[tuple[DataPosition, Any, bool]]) -> Iterator[StepBatches]:
        """Loads quick batches several at a time.

        A step empties the processor's caches, which doubles the time of the load after it.
        """
        while True:
            burst: list[StepBatches] = []
            deadline = perf_counter() + _BURST_SECONDS
            try:
                with one_thread():
                    for job in jobs:
                        burst.append(self._load(job))
                        if job[2] or perf_counter() > deadline:
                            break
            finally:  # An error is raised in the step that it belongs to.
                yield from burst

    def _load(self, job: tuple[DataPosition, Any, bool]) -> StepBatches:
        (epoch, batch, _), indices, is_last = job
        parts, sizes = self._own_parts(indices if isinstance(indices, list) else indices.tolist())

        def load(number: int, part: list[Any]) -> Any:
            self.samples.seek(epoch, batch, number)
            return self.samples.collate(self.samples.fetch(part))

        batches = [self.samples.load_collated(partial(load, *each)) for each in parts]
        after = DataPosition(epoch + 1) if is_last else DataPosition(epoch, batch + 1)
        return StepBatches(batches, sizes, after, len(indices))

    def _sharded_steps(self, start: DataPosition, pin: bool) -> Iterator[StepBatches]:
        """A batch holds samples of several readers, so a second set of workers collates it."""
        if not self.samples.has_shards:
            raise DataError(
                "data.train has changed since the checkpoint: it no longer has num_shards and "
                "shard. Restore the code that reads it, or start a new run"
            )
        positions: deque[DataPosition] = deque()  # They may be large, so the workers get none.
        merger = ShardMerger(self.samples, self._config, self.comm)
        failures: list[Exception] = []

        def jobs() -> Iterator[_PackedStep]:
            try:
                yield from self._shard_jobs(merger, start, positions.append)
            except Exception as error:  # It would leave a loader half built, and hard to stop.
                failures.append(error)

        loader = loading.map_in_workers(self._collate_packed, jobs(), self.workers, pin)
        with closing(merger), loading.started(loader) as steps:
            for batches, sizes, total in steps:
                if failures:  # At once, since the other ranks are waiting for this one's samples.
                    break
                yield StepBatches(batches, sizes, positions.popleft(), total)
        raise failures[0]

    def _shard_jobs(
        self, merger: ShardMerger, start: DataPosition, note: Callable[[DataPosition], None]
    ) -> Iterator[_PackedStep]:
        """`note` gets the position after each step."""
        for epoch, steps in enumerate(merger.epochs(start.epoch, start.stream), start.epoch):
            first = batch = start.batch if epoch == start.epoch else 0
            # A warm start gives a position without a state.
            for step in itertools.islice(steps, 0 if start.stream else first, None):
                parts = self.split(step.samples)
                dealt = _deal_in_runs(len(parts), self.comm.world_size)
                wanted = [[each for n, _ in own for each in parts[n]] for own in dealt]
                own, packed = dealt[self.comm.rank], iter(merger.exchange(wanted))
                job = _PackedStep(
                    [((epoch, batch, n), [next(packed) for _ in parts[n]]) for n, _ in own],
                    [0 if is_spare else len(parts[n]) for n, is_spare in own],
                    len(step.samples),
                )
                batch += 1
                after = (epoch + 1, 0) if step.ends_epoch else (epoch, batch)
                note(DataPosition(*after, step.state))
                yield job
            if batch == first:
                raise DataError(self._why_empty(epoch, first))

    def _collate_packed(self, job: _PackedStep) -> tuple[list[Any], list[int], int]:
        def load(position: Sequence[int], part: list[Packed]) -> Any:
            self.samples.seek_collate(*position)
            return self.samples.collate([*map(unpack, part)])

        batches = [self.samples.load_collated(partial(load, *each)) for each in job.parts]
        return batches, job.sizes, job.total

    def _stream(self, start: DataPosition) -> Iterator[StepBatches | None]:
        """Yields None for each replayed batch, so that the training process sees progress."""
        if start.stream is not None:
            self.samples.seek(start.epoch)
            self.samples.dataset.load_state_dict(start.stream)
            # State that was taken at the end of a pass may mean "finished", or "start again".
            resumed = self._stream_epoch(start.epoch, start.batch, replay=0)
            first = next(resumed, None)
            if first is None and start.batch:
                raise DataError("data.train has no samples left after its load_state_dict")
            yield from itertools.chain([first], resumed)
            start = DataPosition(start.epoch + (first is not None))
        for epoch in itertools.count(start.epoch):
            step = None
            replay = start.batch if epoch == start.epoch else 0
            for step in self._stream_epoch(epoch, 0, replay):
                yield step
            if step is None:
                raise DataError(self._why_empty(epoch, replay))

    def _why_empty(self, epoch: int, replay: int) -> str:
        if replay:
            return (
                f"data.train has changed: epoch {epoch + 1} had more than {replay} batches, and "
                "now ends sooner. Restore the data, or start a new run"
            )
        if epoch:
            return (
                f"data.train gave no batch in epoch {epoch + 1}; an iterable data set must "
                "start again each time that it is iterated over"
            )
        if self.drop_last:
            size = self.batch_size
            return f"data.train has fewer samples than a batch of {size}, and drop_last is set"
        return "data.train has no samples"

    def _stream_epoch(self, epoch: int, first: int, replay: int) -> Iterator[StepBatches | None]:
        """Reads one batch ahead, to know which step ends the epoch."""
        self.samples.seek(epoch)
        items = iter(self.samples.dataset)
        waiting: StepBatches | None = None
        for batch in itertools.count(first):
            self.samples.seek(epoch, batch)
            rows = list(itertools.islice(items, self.batch_size))
            if len(rows) < (self.batch_size if self.drop_last else 1):
                break
            if batch < replay:
                yield None
                continue
            parts, sizes = self._own_parts(rows)
            after = DataPosition(epoch, batch + 1, self._stream_state())
            # A stream that has just resumed may have drawn more numbers than one that ran on.
            position = (epoch, batch) if self.comm.is_rank_zero else (epoch, batch, self.comm.rank)
            batches = self.samples.load_collated(partial(self._collated, parts, position))
            step = StepBatches(batches, sizes, after, len(rows))
            if waiting:
                yield waiting
            waiting = step
        if waiting:
            yield waiting._replace(next_position=DataPosition(epoch + 1, 0, self._stream_state()))

    def _collated(self, parts: list[tuple[int, list[Any]]], position: Sequence[int]) -> list[Any]:
        self.samples.seek_collate(*position)
        return [self.samples.collate(part) for _, part in parts]

    def _stream_state(self) -> Any:
        dataset = self.samples.dataset
        return copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None

    def _own_parts(self, items: Sequence[Any]) -> tuple[list[tuple[int, list[Any]]], list[int]]:
        """This rank's micro-batches with their numbers in the step, and their sizes."""
        if self.micro_batches == 1:
            return [(0, list(items))], [len(items)]
        parts = self.split(items)
        numbers = list(loading.shard_by_rank(range(len(parts)), self.comm))
        own = [(number, parts[number]) for number, _ in numbers]
        return own, [0 if is_spare else len(parts[number]) for number, is_spare in numbers]

    def split(self, items: Sequence[Any]) -> list[list[Any]]:
        """Nearly equal micro-batches. A short batch gets fewer: batch norm fails on tiny ones."""
        parts = min(math.ceil(self.micro_batches * len(items) / self.batch_size), len(items))
        edges = [len(items) * number // parts for number in range(parts + 1)]
        return [list(items[start:end]) for start, end in itertools.pairwise(edges)]


def _deal_in_runs(parts: int, ranks: int) -> list[list[tuple[int, bool]]]:
    """Each rank's micro-batches by number, with whether each is a spare.

    A rank gets neighbours, because those come from the lanes that it reads itself.
    """
    numbers, most = iter(range(parts)), math.ceil(parts / ranks)
    runs = [[(next(numbers), False) for _ in range(rank, parts, ranks)] for rank in range(ranks)]
    return [run + [(0, True)] * (most - len(run)) for run in runs]
