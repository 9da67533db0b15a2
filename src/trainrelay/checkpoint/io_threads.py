"""Several shards at once. Hashing, copying and I/O all release the interpreter's lock."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 4
_BYTES_A_THREAD = 8 << 20

_helped = threading.local()


def processor_seconds() -> float:
    """This thread's, with those of the threads that `in_threads` has run for it."""
    return time.thread_time() + getattr(_helped, "seconds", 0.0)


def threads_for(size: int) -> int:
    return min(THREADS, 1 + size // _BYTES_A_THREAD)


def in_threads(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`work` of each item. After an error no more is begun, and what was begun is waited for.

    An executor would refuse the work once the script has ended, which its last save may outlast.
    """
    if min(threads, len(items)) <= 1:
        return list(map(work, items))
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    numbers = iter(range(len(items)))
    spent: list[float] = []

    def drain() -> None:
        while not errors and (number := next(numbers, None)) is not None:
            try:
                results[number] = work(items[number])
            except BaseException as error:
                errors[number] = error
        spent.append(processor_seconds())

    comm = [threading.Thread(target=drain, name="trainrelay-shard") for _ in items[:threads]]
    try:
        for thread in comm:
            thread.daemon = True
            thread.start()
        for thread in comm:
            thread.join()
    except BaseException as interruption:
        errors[-1] = interruption
    _helped.seconds = getattr(_helped, "seconds", 0.0) + sum(spent)
    if errors:
        raise errors[min(errors)]
    return results
