"""What must be known of the steps of a Hugging Face stream, such as `shuffle` and `skip`.

Every private name of that library that trainrelay uses is here.
"""

import sys
from concurrent import futures
from types import SimpleNamespace
from typing import Any

import numpy as np

from trainrelay import torch_compat
from trainrelay.reproducibility.generators import Generators, generators_in
from trainrelay.reproducibility.object_graph import attributes_of, reachable

_MODULE = "datasets.iterable_dataset"
_SHUFFLE = {"BufferShuffledExamplesIterable"}
_SLICES = {"SkipExamplesIterable", "TakeExamplesIterable"}
# Each shard would skip or take rows of its own, or repeat itself in place of the next one.
_OF_THE_WHOLE = {*_SLICES, "RepeatExamplesIterable", "DistributedConfig"}


def read_reproducibly() -> None:
    """From now on, streams give the same rows in this process as in any other.

    In a loader's worker, the library shuffles with another seed. To shuffle or interleave, it runs
    the earlier steps in threads, whose random numbers no seed can fix, and then waits 5 s for them.
    """
    torch_compat.hide_worker_info()
    library: Any = sys.modules.get(_MODULE)
    if library:
        library.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
        inline = vars(futures) | {"ThreadPoolExecutor": _executor}
        library.concurrent = SimpleNamespace(futures=SimpleNamespace(**inline))


def must_stay_whole(stream: Any) -> bool:
    """Whether its shards together have other rows than it has."""
    return bool(_steps(stream, _OF_THE_WHOLE)) or _numbers_rows(stream)


def has_shuffle_buffer(stream: Any) -> bool:
    """Its `state_dict` then leaves out the rows in the buffer."""
    return bool(_steps(stream, _SHUFFLE))


def must_keep_order(stream: Any) -> bool:
    """Whether `set_epoch` would change the rows' numbers, or those that `skip` or `take` leaves."""
    return _numbers_rows(stream) or any(_own_generators(each) for each in _steps(stream, _SLICES))


def has_unseeded_step(stream: Any) -> bool:
    """NumPy seeds such a step with 128 bits from the operating system."""
    sequences = (each.bit_generator.seed_seq for each in _own_generators(stream))
    seeds = (getattr(each, "entropy", None) for each in sequences)
    return any(isinstance(seed, int) and seed.bit_length() > 96 for seed in seeds)


def other_generators(stream: Any) -> Generators:
    """Those that are not the library's own, which hold the seeds that the user gave its steps."""
    if not (found := generators_in({"dataset": stream})):
        return {}
    own = set(map(id, _own_generators(stream)))
    return {path: each for path, each in found.items() if id(each) not in own}


class _InlineExecutor(futures.Executor):
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        done: futures.Future[Any] = futures.Future()
        done.set_result(function(*args, **kwargs))
        return done


def _executor(max_workers: int, thread_name_prefix: str = "") -> futures.Executor:
    """The threads with a name are those of `decode(num_threads=...)`, which draw no numbers."""
    if thread_name_prefix:
        return futures.ThreadPoolExecutor(max_workers, thread_name_prefix)
    return _InlineExecutor()


def _numbers_rows(stream: Any) -> bool:
    """As `add_column` does, and a `map` or `filter` with indices. Each shard would count from 0."""
    return any(attributes_of(part).get("with_indices") for part in _parts(stream))


def _own_generators(stream: Any) -> list[np.random.Generator]:
    held = (each for part in _parts(stream) for each in attributes_of(part).values())
    return [each for each in held if type(each) is np.random.Generator]


def _steps(stream: Any, names: set[str]) -> list[Any]:
    return [part for part in _parts(stream) if type(part).__name__ in names]


def _parts(stream: Any) -> list[Any]:
    found = (value for _, value in reachable({"": stream}))
    return [each for each in found if type(each).__module__ == _MODULE]
