"""Loads a batch the same way in any process: seeded by position, and on one thread."""

import atexit
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, IterableDataset, Subset

from trainrelay import torch_compat, tree
from trainrelay.data.generators import DataGenerators, Rebuilt, ReplayedGenerators, SavedGenerators
from trainrelay.data.shards import hugging_face
from trainrelay.distributed.communicator import Communicator
from trainrelay.errors import TrainrelayError
from trainrelay.reproducibility.seeding import reseed, seed_for
from trainrelay.reproducibility.threads import one_thread

T = TypeVar("T")

# Not their loaders, because an error's traceback can keep an iterator alive after its loader.
_worker_iterators: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass
class SeededSamples:
    """A data set, the function that makes batches of it, and the seeds of both."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int
    purpose: str
    rebuilt: Rebuilt = nullcontext

    def __post_init__(self) -> None:
        self.layers = list(_layers(self.dataset))
        self.length = length_of(self.dataset)
        self._epoch: int | None = None
        self._position: tuple[int, ...] = ()
        self._has_fetched = self._has_collated = False
        held = self.dataset, self.collate, self.seed
        if not self.is_stream:
            self._generators = DataGenerators(*held)
        elif hasattr(self.dataset, "state_dict"):
            self._generators = SavedGenerators(*held)
        else:
            self._generators = ReplayedGenerators(*held, self.rebuilt)

    @property
    def is_stream(self) -> bool:
        indexed = hasattr(self.dataset, "__getitem__") and self.length is not None
        return isinstance(self.dataset, IterableDataset) or not indexed

    @property
    def has_shards(self) -> bool:
        can_shard = callable(getattr(self.dataset, "shard", None))
        return self.is_stream and can_shard and hasattr(self.dataset, "num_shards")

    @property
    def is_plain(self) -> bool:
        """Whether seeking changes nothing in it, which the model or validation might share."""
        is_told = any(
            hasattr(each, name) for each in self.layers for name in ("set_epoch", "reseed")
        )
        return not (is_told or self._generators.of_dataset)

    def iterate(self) -> Iterator[Any]:
        """One pass over a stream, which is the same in a worker as outside one."""
        if self.has_shards:
            hugging_face.read_reproducibly()
        samples: Iterator[Any] = iter(self.dataset)
        return samples

    def attribute(self, name: str) -> Any:
        """The data set's attribute, or that of the one that it is a subset of."""
        return next((getattr(each, name) for each in self.layers if hasattr(each, name)), None)

    def fingerprint(self) -> str:
        own = [str(each.fingerprint()) for each in self.layers if hasattr(each, "fingerprint")]
        length = "no length" if self.length is None else f"{self.length} samples"
        return ", ".join([length, *(f"fingerprint {each}" for each in own)])

    def seek(self, epoch: int, *position: int) -> None:
        """Put every source of randomness where it belongs for the batch at this position.

        Without a position, it prepares the start of a stream's pass.
        """
        if epoch != self._epoch or (self._generators.rewinds and not position):
            # Each worker enters an epoch at another batch, and set_epoch may draw numbers.
            self._epoch = epoch
            self._generators.enter_epoch(f"{self.purpose} epoch", epoch, self._set_epoch)
        self._position = epoch, *position
        self._generators.enter_batch(self.purpose, epoch, *position)
        self._reseed(self.purpose, epoch, *position)

    def seek_collate(self, *position: int) -> None:
        """Seed only what the collate function draws from, and leave a stream's own order alone."""
        self._generators.enter_collate(f"{self.purpose} collate", *position)
        reseed(self.seed, f"{self.purpose} collate", *position)

    def fetch(self, indices: Sequence[Any]) -> list[Any]:
        if getattr(self.dataset, "__getitems__", None):
            samples: list[Any] = self.dataset.__getitems__(list(indices))
        else:
            dataset = self.dataset
            samples = [dataset[index] for index in indices]
        is_first, self._has_fetched = not self._has_fetched, True
        # A data set may make its generator at its first read, too late for that read's seed.
        if is_first and self._generators.find_more() and self._position:
            self.seek(*self._position)
            return self.fetch(indices)
        return samples

    def load_collated(self, load: Callable[[], T]) -> T:
        """The result of `load`, which seeks and collates.

        A collate function may make its generator in its first call. That call is then repeated.
        """
        loaded = load()
        is_first, self._has_collated = not self._has_collated, True
        return load() if is_first and self._generators.find_more_of_collate() else loaded

    def _set_epoch(self) -> bool:
        assert self._epoch is not None
        self._reseed(f"{self.purpose} epoch", self._epoch)
        told = [layer for layer in self.layers if hasattr(layer, "set_epoch")]
        for layer in told:
            layer.set_epoch(self._epoch)
        return bool(told)

    def _reseed(self, purpose: str, *position: int) -> None:
        """Call it after seeding the data's generators, so that the user's `reseed` decides."""
        reseed(self.seed, purpose, *position)
        for number, layer in enumerate(self.layers):
            if hasattr(layer, "reseed"):
                layer.reseed(seed_for(self.seed, purpose, "data", number, *position))


def shard_by_rank(items: Iterable[T], comm: Communicator) -> Iterator[tuple[T, bool]]:
    """This rank's items, each with whether it is a spare.

    Ranks must call the model equally often, so one that comes up short gets the first item as a
    spare, whose result is not used.
    """
    first: list[T] = []
    count = 0
    for count, item in enumerate(items, 1):
        first = first or [item]
        if (count - 1) % comm.world_size == comm.rank:
            yield item, False
    if 0 < count % comm.world_size <= comm.rank:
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


@dataclass
class _JobDataset:
    load: Callable[[Any], Any]

    def __getitem__(self, job: Any) -> Any:
        try:
            with one_thread():
                return self.load(job)
        except TrainrelayError as error:
            return error


class _IteratorDataset(IterableDataset[Any]):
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
class _RaisingLoader:
    """Our errors arrive as items, because a DataLoader would bury their message in a traceback."""

    items: Iterable[Any]
    _iterator: Any = None

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self.items)
        if isinstance(self.items, DataLoader):
            _worker_iterators.add(iterator)
            self._iterator = iterator
        return map(_unless_error, iterator)


@contextmanager
def started(loader: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """The items of one of this module's loaders. Afterwards its workers have stopped."""
    assert isinstance(loader, _RaisingLoader)
    try:
        yield iter(loader)
    finally:
        if loader._iterator is not None:
            torch_compat.shut_down_workers(loader._iterator)


def _unless_error(item: Any) -> Any:
    if isinstance(item, TrainrelayError):
        raise item
    return item


def map_in_workers(
    load: Callable[[Any], Any], jobs: Iterable[Any], workers: int, pin: bool
) -> Iterable[Any]:
    """`load` of each job, in order."""
    if workers == 0:
        return stream_in_worker(lambda: map(load, jobs))
    return _RaisingLoader(_loader(_JobDataset(load), workers, pin, sampler=jobs))


def stream_in_worker(
    make: Callable[[], Iterator[Any]], workers: int = 0, pin: bool = False
) -> Iterable[Any]:
    """What `make` yields. At most one worker reads it, or their number would change its order."""
    dataset = _IteratorDataset(make)
    return _RaisingLoader(_loader(dataset, 1, pin) if workers else dataset)


def _loader(dataset: Any, workers: int, pin: bool, **options: Any) -> DataLoader[Any]:
    atexit.register(_stop_workers)
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=lambda item: tree.map_tensors(tree.unexpanded, item) if pin else item,
        num_workers=workers,
        pin_memory=pin,
        persistent_workers=True,
        multiprocessing_context="fork",
        # A scheduler may signal every process, and the trainer needs its workers until it saves.
        worker_init_fn=_ignore_signals,
        generator=torch.Generator(),
        **options,
    )


def _stop_workers() -> None:
    """The garbage collector would close their queues first, and then wait 10 s for them."""
    for iterator in _worker_iterators:
        torch_compat.shut_down_workers(iterator)


def _ignore_signals(_worker: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
