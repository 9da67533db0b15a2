"""What happens during a run, for code to act on. The log is only for people.

An event reaches the subscribers of the process that emits it, and then those of its parent. Of a
job with several ranks, only rank 0's events reach the flow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from trainrelay.process import child


class Event(child.Message):
    """Subclass it in any module that does not import torch."""


@dataclass(frozen=True)
class CheckpointSaved(Event):
    step: int


@dataclass(frozen=True)
class TrainProgress(Event):
    stage: str
    attempt: int
    step: int
    total: int | None
    loss: float
    finished: bool


@dataclass(frozen=True)
class Throughput(Event):
    """The totals of an attempt's steps so far. Validation and saves are no part of a step."""

    samples: int
    seconds: float
    wait_seconds: float
    """The part of `seconds` that was spent waiting for data."""
    peak_bytes: int
    peak_gpu_bytes: int | None = None

    def __add__(self, other: "Throughput") -> "Throughput":
        return Throughput(
            self.samples + other.samples,
            self.seconds + other.seconds,
            self.wait_seconds + other.wait_seconds,
            max(self.peak_bytes, other.peak_bytes),
            max(self.peak_gpu_bytes or 0, other.peak_gpu_bytes or 0) or None,
        )


E = TypeVar("E", bound=Event)

_subscribers: list[tuple[type[Event], Callable[[Any], object]]] = []


def emit(event: Event) -> None:
    for kind, callback in list(_subscribers):
        if isinstance(event, kind):
            callback(event)
    child.send(event)


def subscribe(kind: type[E], callback: Callable[[E], object]) -> None:
    """From now on `callback` gets each event of this kind, in the thread that emits it."""
    _subscribers.append((kind, callback))


@contextmanager
def subscribed(kind: type[E], callback: Callable[[E], object]) -> Iterator[None]:
    subscribe(kind, callback)
    try:
        yield
    finally:
        _subscribers.remove((kind, callback))
