"""The threads that save and read. Hashing, copying and I/O all release the interpreter's lock."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Thread, local
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 4
_BYTES_A_THREAD = 8 << 20

_delegated = local()


class BackgroundThread:
    """Runs one piece of work at a time. What it raises is raised by the next call but `drain`."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "trainrelay-save")
        self._pending: Future[None] | None = None

    def submit(self, work: Callable[..., None], *arguments: Any) -> None:
        self.wait()
        self._pending = self._executor.submit(work, *arguments)

    def is_busy(self) -> bool:
        if self._pending and self._pending.done():
            self.wait()
        return self._pending is not None

    def drain(self, seconds: float | None = None) -> None:
        wait([self._pending] if self._pending else [], seconds)

    def wait(self) -> None:
        self.drain()
        pending, self._pending = self._pending, None
        if pending:
            pending.result()


def processor_seconds() -> float:
    """The processor time of this thread, and of those that `in_threads` has run for it."""
    return time.thread_time() + getattr(_delegated, "seconds", 0.0)


def threads_for(size: int) -> int:
    return min(THREADS, 1 + size // _BYTES_A_THREAD)


def in_threads(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`work` of each item. After an error no more is begun, and what was begun is waited for.

    An executor would refuse the work once the script has ended, which its last save may outlast.
    """
    if (threads := min(threads, len(items))) <= 1:
        return list(map(work, items))
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    numbers = iter(range(len(items)))
    spent: list[float] = []

    def work_on() -> None:
        while not errors and (number := next(numbers, None)) is not None:
            try:
                results[number] = work(items[number])
            except BaseException as error:
                errors[number] = error
        spent.append(processor_seconds())

    workers = [Thread(target=work_on, name="trainrelay-shard", daemon=True) for _ in range(threads)]
    try:
        for thread in workers:
            thread.start()
        for thread in workers:
            thread.join()
    except BaseException as interruption:
        errors[-1] = interruption
    _delegated.seconds = getattr(_delegated, "seconds", 0.0) + sum(spent)
    if errors:
        raise errors[min(errors)]
    return results
