"""Reads samples for a check, apart from training, and digests them alike in every process."""

import os
import queue
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader

from trainrelay import tree
from trainrelay.data.datasets import rebuilt
from trainrelay.data.loading import SeededSamples, stream_in_worker
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.object_graph import attributes_of, is_user_code, reachable
from trainrelay.reproducibility.preserve import preserved_data

T = TypeVar("T")
_FOLD = 1021
# Another processor may round a transform's result differently.
_ROUNDING = 1e-5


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
    return samples.iterate()


def _share_a_position(first: Any, second: Any) -> bool:
    held = {id(value): value for _, value in reachable({"": first})}
    return (first is second and not is_user_code(first)) or any(
        id(value) in held and issubclass(type(value), Iterator | queue.Queue)
        for _, value in reachable({"": second})
    )


class SampleSummary(NamedTuple):
    exact: str
    """A digest of everything but the floating-point values."""
    norm: float
    projections: list[float]
    """Of those values, on fixed random directions. They change by about as much as the values."""

    def matches(self, other: "SampleSummary") -> bool:
        pairs = zip(self.projections, other.projections, strict=True)
        limit = _ROUNDING * max(self.norm, other.norm)
        return self.exact == other.exact and all(abs(a - b) <= limit for a, b in pairs)


def digest_sample(sample: Any) -> bytes:
    hasher = xxhash.xxh3_128()
    for value in _values(sample):
        hasher.update(_bytes(value))
    return hasher.digest()


def summarize_sample(sample: Any) -> SampleSummary:
    hasher, floats = xxhash.xxh3_64(), [np.zeros(0)]
    for value in _values(sample):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            floats.append(np.nan_to_num(value.ravel().astype(np.float64), posinf=1, neginf=-1))
        else:
            # The data may have moved to another folder. Path.exists would raise for a long text.
            is_path = isinstance(value, str) and value[:1] == "/" and os.path.exists(value)  # noqa: PTH110
            hasher.update(_bytes(Path(str(value)).name if is_path else value))
    values = np.concatenate(floats)
    folded = np.pad(values, (0, -len(values) % _FOLD)).reshape(-1, _FOLD).sum(0)
    projections = np.random.RandomState(0).standard_normal((2, _FOLD)) @ folded
    return SampleSummary(hasher.hexdigest(), float(np.linalg.norm(values)), projections.tolist())


def _values(sample: Any, depth: int = 2) -> Iterator[np.ndarray | str | bytes]:
    for _, leaf in tree.leaves(sample):
        if isinstance(leaf, torch.Tensor):
            tensor = leaf.detach().cpu().to_dense()
            yield (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        elif isinstance(leaf, str | bytes | PurePath):
            yield leaf if isinstance(leaf, bytes) else str(leaf)
        elif isinstance(leaf, int | float) or _is_array(leaf):
            array = np.asarray(leaf)
            yield array if array.dtype != object else str(array.tolist())
        elif depth:
            yield from _values(attributes_of(leaf), depth - 1)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")


def _bytes(value: np.ndarray | str | bytes) -> bytes:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return (value.encode(errors="backslashreplace") if isinstance(value, str) else value) + b"\0"
