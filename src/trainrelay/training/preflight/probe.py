"""Reads samples for a check, apart from the batches that training gets."""

import queue
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from trainrelay.data.datasets import rebuilt
from trainrelay.data.loading import SeededSamples, stream_in_worker
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.object_graph import is_user_code, reachable
from trainrelay.reproducibility.preserve import preserved_data

T = TypeVar("T")


def in_worker(work: Callable[[], Iterator[T]], builder: Builder) -> Iterator[T]:
    """What `work` yields until it fails, in a loader worker if training has those.

    A data set may start threads at its first read, which would hang workers forked after that.
    """

    def until_failure() -> Iterator[T]:
        with suppress(Exception):  # It is for training to report, with the step.
            yield from work()

    return child.with_heartbeats(stream_in_worker(until_failure, builder.recipe.data.workers))


def as_samples(builder: Builder, dataset: Any, collate: Any = list) -> SeededSamples | None:
    """None if it is no data set, since `train.function` may be given any object."""
    dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    if hasattr(dataset, "__iter__") or all(hasattr(dataset, n) for n in ("__len__", "__getitem__")):
        with suppress(TypeError):
            return SeededSamples(dataset, collate, builder.recipe.seed, "probe")
    return None


@contextmanager
def open_samples(builder: Builder, key: str, collate: Any = list) -> Iterator[SeededSamples | None]:
    """`data.KEY`, such that reading it does not affect training. None if that is impossible."""
    samples = as_samples(builder, builder.datasets[key].dataset, collate)
    if samples is None:
        yield None
        return
    with ExitStack() as stack:
        stack.enter_context(preserved_data(samples.dataset, collate))
        if samples.is_stream:
            # Reading the stream itself would move it on.
            first, samples = samples.dataset, None
            with suppress(Exception):
                second = stack.enter_context(rebuilt(builder, key))
                if not _share_a_position(first, second):
                    samples = as_samples(builder, second, collate)
        yield samples


def read_sample(samples: SeededSamples, index: Any, *position: int) -> Any:
    """One sample, with its augmentation seeded by `position`."""
    samples.seek(0, *position)
    fetched = samples.fetch([index])
    return fetched[0] if isinstance(fetched, list) else fetched


def read_stream(samples: SeededSamples) -> Iterator[Any]:
    samples.seek(0)
    rows: Iterator[Any] = iter(samples.dataset)
    return rows


def _share_a_position(first: Any, second: Any) -> bool:
    held = {id(value): value for _, value in reachable({"": first})}
    return (first is second and not is_user_code(first)) or any(
        id(value) in held and issubclass(type(value), Iterator | queue.Queue)
        for _, value in reachable({"": second})
    )
