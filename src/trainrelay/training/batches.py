"""Which samples make up each step of a stage."""

import copy
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from trainrelay.errors import DataError
from trainrelay.process import child
from trainrelay.recipe.schema import Recipe
from trainrelay.seeding import reseed, seed_for
from trainrelay.training.loading import Samples, mapped, streamed

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """Where the next step's samples are. It is all that a resume needs of the data."""

    epoch: int = 0
    batch: int = 0
    stream: Any = None
    """An iterable data set's own state."""


class Step(NamedTuple):
    batches: list[Any]
    """One for each micro-batch."""
    sizes: list[int]
    after: Place


class TrainingData:
    def __init__(self, samples: Samples, sampler: Any, recipe: Recipe) -> None:
        self.samples, self.sampler = samples, sampler
        self.size, self.drop_last = recipe.data.batch_size, recipe.data.drop_last
        self.parts, self.workers = recipe.train.accumulate, recipe.data.workers
        counted = samples.dataset if sampler is None else sampler
        self.steps_per_epoch: int | None = None
        if hasattr(counted, "__len__"):
            self.steps_per_epoch = self._steps_in(len(counted))

    def steps(self, start: Place, pin: bool = False) -> Iterator[Step]:
        """Every step from `start` on, without end."""
        if not self.samples.is_stream:
            return iter(mapped(self._load, self._jobs(start), self.workers, pin))
        if self.workers > 1:
            log.info("data.train is iterable, so one worker reads it, which keeps its order fixed")
        if start.batch and start.stream is None:
            log.info("data.train has no state_dict, so %d batches are read again", start.batch)
        return iter(streamed(lambda: self._stream(start), self.workers, pin))

    def _steps_in(self, samples: int) -> int:
        steps = samples // self.size if self.drop_last else math.ceil(samples / self.size)
        if steps == 0:
            raise DataError(
                f"data.train has {samples} samples"
                + (f", fewer than a batch of {self.size}, and drop_last is set" if samples else "")
            )
        return steps

    def _order(self, epoch: int) -> Any:
        seed, purpose = self.samples.seed, f"{self.samples.purpose} order"
        if self.sampler is None:
            # Unlike a Generator's, RandomState's numbers are the same in every NumPy release.
            generator = np.random.RandomState(seed_for(seed, purpose, "numpy", epoch))
            return generator.permutation(len(self.samples.dataset))
        reseed(seed, purpose, epoch)
        own_seed = seed_for(seed, purpose, "sampler", epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        if hasattr(self.sampler, "reseed"):
            self.sampler.reseed(own_seed)
        if isinstance(getattr(self.sampler, "generator", None), torch.Generator):
            self.sampler.generator.manual_seed(own_seed)
        return list(self.sampler)

    def _jobs(self, start: Place) -> Iterator[tuple[Place, list[Any], Place]]:
        for epoch in itertools.count(start.epoch):
            order = self._order(epoch)
            steps = self._steps_in(len(order))
            for batch in range(start.batch if epoch == start.epoch else 0, steps):
                indices = order[batch * self.size : (batch + 1) * self.size]
                after = Place(epoch, batch + 1) if batch + 1 < steps else Place(epoch + 1)
                yield (
                    Place(epoch, batch),
                    indices if isinstance(indices, list) else indices.tolist(),
                    after,
                )

    def _load(self, job: tuple[Place, list[Any], Place]) -> Step:
        place, indices, after = job
        batches, parts = [], _split(indices, self.parts)
        for number, part in enumerate(parts):
            self.samples.seek(place.epoch, place.batch, number)
            batches.append(self.samples.collate(self.samples.fetch(part)))
        return Step(batches, list(map(len, parts)), after)

    def _stream(self, start: Place) -> Iterator[Step]:
        if start.stream is not None:
            self.samples.seek(start.epoch)
            self.samples.dataset.load_state_dict(start.stream)
            # State that was taken at the end of a pass may mean "finished", or "start again".
            resumed = self._stream_epoch(start.epoch, start.batch, replay=0)
            first = next(resumed, None)
            if first is None and start.batch:
                raise DataError("data.train has no samples left after its load_state_dict")
            yield from itertools.chain([first] if first else [], resumed)
            start = Place(start.epoch + (first is not None))
        for epoch in itertools.count(start.epoch):
            step = None
            replay = start.batch if epoch == start.epoch else 0
            for step in self._stream_epoch(epoch, 0, replay):
                yield step
            if step is None:
                raise DataError(
                    f"data.train gave no batch in epoch {epoch + 1}; an iterable data set must "
                    "start again each time that it is iterated over"
                )

    def _stream_epoch(self, epoch: int, first: int, replay: int) -> Iterator[Step]:
        """Reads one batch ahead, to know which step ends the epoch."""
        self.samples.seek(epoch)
        items = iter(self.samples.dataset)
        waiting: Step | None = None
        for batch in itertools.count(first):
            child.beat()
            self.samples.seek(epoch, batch)
            rows = list(itertools.islice(items, self.size))
            if len(rows) < (self.size if self.drop_last else 1):
                break
            if batch < replay:
                continue
            parts = _split(rows, self.parts)
            after = Place(epoch, batch + 1, self._stream_state())
            step = Step(
                [self.samples.collate(part) for part in parts], list(map(len, parts)), after
            )
            if waiting:
                yield waiting
            waiting = step
        if waiting:
            yield waiting._replace(after=Place(epoch + 1, 0, self._stream_state()))

    def _stream_state(self) -> Any:
        dataset = self.samples.dataset
        return copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None


def _split(items: Sequence[Any], parts: int) -> list[list[Any]]:
    """`items` in up to `parts` nearly equal runs."""
    parts = min(parts, len(items))
    edges = [len(items) * number // parts for number in range(parts + 1)]
    return [list(items[start:end]) for start, end in itertools.pairwise(edges)]
