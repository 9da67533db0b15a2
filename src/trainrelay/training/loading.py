"""Loads a batch the same way in any process: seeded by position, and on one thread."""

import random
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, IterableDataset, Subset

from trainrelay.checkpoint.team import Team
from trainrelay.errors import TrainrelayError
from trainrelay.seeding import reseed, seed_for
from trainrelay.training.threads import one_thread

T = TypeVar("T")

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@dataclass
class Samples:
    """A data set, the function that makes batches of it, and the seeds of both."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int
    purpose: str

    def __post_init__(self) -> None:
        self.layers = list(_layers(self.dataset))
        self.length = length_of(self.dataset)
        self._epoch: int | None = None

    @property
    def is_stream(self) -> bool:
        indexed = hasattr(self.dataset, "__getitem__") and self.length is not None
        return isinstance(self.dataset, IterableDataset) or not indexed

    def attribute(self, name: str) -> Any:
        """The data set's attribute, or that of the one that it is a subset of."""
        return next((getattr(each, name) for each in self.layers if hasattr(each, name)), None)

    def fingerprint(self) -> str:
        own = [str(each.fingerprint()) for each in self.layers if hasattr(each, "fingerprint")]
        length = "no length" if self.length is None else f"{self.length} samples"
        return ", ".join([length, *(f"fingerprint {each}" for each in own)])

    def unseeded(self) -> list[str]:
        """The generators that the data set holds, and that `seek` cannot reach."""
        return [
            f"{type(layer).__name__}.{name}"
            for layer in self.layers
            if not hasattr(layer, "reseed") and not hasattr(layer, "state_dict")
            for name, value in getattr(layer, "__dict__", {}).items()
            if isinstance(value, _GENERATORS)
        ]

    def seek(self, epoch: int, *position: int) -> None:
        """Put every source of randomness where it belongs for the batch at this position."""
        if epoch != self._epoch:
            # Each worker enters an epoch at another batch, and set_epoch may draw numbers.
            self._epoch = epoch
            self._reseed(f"{self.purpose} epoch", epoch)
            for layer in self.layers:
                if hasattr(layer, "set_epoch"):
                    layer.set_epoch(epoch)
        self._reseed(self.purpose, epoch, *position)

    def fetch(self, indices: Sequence[Any]) -> list[Any]:
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(list(indices))  # type: ignore[no-any-return]
        return [self.dataset[index] for index in indices]

    def _reseed(self, purpose: str, *position: int) -> None:
        reseed(self.seed, purpose, *position)
        for number, layer in enumerate(self.layers):
            if hasattr(layer, "reseed"):
                layer.reseed(seed_for(self.seed, purpose, "data", number, *position))


def dealt(items: Iterable[T], team: Team) -> Iterator[tuple[T, bool]]:
    """This rank's items, each with whether it is a spare.

    Ranks must call the model equally often. One that comes up short repeats the first item.
    """
    first: list[T] = []
    count = 0
    for count, item in enumerate(items, 1):
        first = first or [item]
        if (count - 1) % team.size == team.rank:
            yield item, False
    if 0 < count % team.size <= team.rank:
        yield first[0], True


def length_of(items: Any) -> int | None:
    if not isinstance(items, IterableDataset):
        return len(items) if hasattr(items, "__len__") else None
    with suppress(TypeError):  # a ChainDataset has `__len__` even if its parts do not
        return len(items)  # type: ignore[arg-type]
    return None


def _layers(dataset: Any) -> Iterator[Any]:
    yield dataset
    if isinstance(dataset, Subset):
        yield from _layers(dataset.dataset)
    elif isinstance(dataset, ConcatDataset | ChainDataset):
        for each in dataset.datasets:
            yield from _layers(each)


class _Jobs:
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self.load = load

    def __getitem__(self, job: Any) -> Any:
        try:
            with one_thread():
                return self.load(job)
        except TrainrelayError as error:
            return error


class _Stream(IterableDataset[Any]):
    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self.make = make

    def __iter__(self) -> Iterator[Any]:
        items = self.make()
        while True:
            try:
                with one_thread():
                    item = next(items, self)
            except TrainrelayError as error:
                item = error
            if item is self:
                return
            yield item


@dataclass
class _Loaded:
    """Our errors arrive as items, because a DataLoader would bury their message in a traceback."""

    items: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return map(_unless_error, self.items)


def _unless_error(item: Any) -> Any:
    if isinstance(item, TrainrelayError):
        raise item
    return item


def mapped(
    load: Callable[[Any], Any], jobs: Iterable[Any], workers: int, pin: bool
) -> Iterable[Any]:
    """`load` of each job, in order."""
    if workers == 0:
        return streamed(lambda: map(load, jobs), workers, pin)
    return _Loaded(_loader(_Jobs(load), workers, pin, sampler=jobs))


def streamed(make: Callable[[], Iterator[Any]], workers: int, pin: bool) -> Iterable[Any]:
    """What `make` yields. One worker at most reads it, or their number would set its order."""
    return _Loaded(_loader(_Stream(make), 1, pin) if workers else _Stream(make))


def _loader(dataset: Any, workers: int, pin: bool, **options: Any) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=lambda item: item,
        num_workers=workers,
        pin_memory=pin,
        persistent_workers=True,
        multiprocessing_context="fork",
        # A scheduler may signal every process, and the trainer needs its workers until it saves.
        worker_init_fn=lambda _: _ignore_signals(),
        generator=torch.Generator(),
        **options,
    )


def _ignore_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
