"""Loads a batch the same way in any process: seeded by position, and on one thread."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from trainrelay.seeding import reseed, seed_for


@dataclass
class Samples:
    """A data set, the function that makes batches of it, and the seeds of both."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int
    purpose: str

    def __post_init__(self) -> None:
        self.layers = list(_layers(self.dataset))
        self._epoch: int | None = None

    @property
    def is_stream(self) -> bool:
        indexed = hasattr(self.dataset, "__getitem__")
        return isinstance(self.dataset, IterableDataset) or not indexed

    def attribute(self, name: str) -> Any:
        """The data set's attribute, or that of the one that it is a subset of."""
        return next((getattr(each, name) for each in self.layers if hasattr(each, name)), None)

    def fingerprint(self) -> str:
        own = [str(each.fingerprint()) for each in self.layers if hasattr(each, "fingerprint")]
        sized = hasattr(self.dataset, "__len__")
        length = f"{len(self.dataset)} samples" if sized else "no length"
        return ", ".join([length, *(f"fingerprint {each}" for each in own)])

    def seek(self, epoch: int, *position: int) -> None:
        """Put every source of randomness where it belongs for the batch at this position."""
        reseed(self.seed, self.purpose, epoch, *position)
        for number, layer in enumerate(self.layers):
            if epoch != self._epoch and hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)
            if hasattr(layer, "reseed"):
                layer.reseed(seed_for(self.seed, self.purpose, "data", number, epoch, *position))
        if epoch != self._epoch:
            self._epoch = epoch
            self.seek(epoch, *position)  # set_epoch may have drawn from the generators

    def fetch(self, indices: Sequence[Any]) -> list[Any]:
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(list(indices))  # type: ignore[no-any-return]
        return [self.dataset[index] for index in indices]


def _layers(dataset: Any) -> Iterator[Any]:
    yield dataset
    if isinstance(dataset, Subset):
        yield from _layers(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for each in dataset.datasets:
            yield from _layers(each)


@contextmanager
def one_thread() -> Iterator[None]:
    """As in a loader worker. Rounding depends on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Jobs:
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self.load = load

    def __getitem__(self, job: Any) -> Any:
        with one_thread():
            return self.load(job)


class _Stream(IterableDataset[Any]):
    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self.make = make

    def __iter__(self) -> Iterator[Any]:
        items = self.make()
        while True:
            with one_thread():
                item = next(items, self)
            if item is self:
                return
            yield item


def mapped(
    load: Callable[[Any], Any], jobs: Iterable[Any], workers: int, pin: bool
) -> Iterable[Any]:
    """`load` of each job, in order."""
    if workers == 0:
        return _Stream(lambda: map(load, jobs))
    return _loader(_Jobs(load), workers, pin, sampler=jobs)


def streamed(make: Callable[[], Iterator[Any]], workers: int, pin: bool) -> Iterable[Any]:
    """What `make` yields. One worker at most reads it, or their number would set its order."""
    return _loader(_Stream(make), 1, pin) if workers else _Stream(make)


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
