"""Carries a request to stop around Prefect's engine, which would report it as a crash.

The code inside a task or flow catches the stop and returns `hold(stop)`, so that Prefect records a
cancellation. The caller has entered `reraised()`, which raises the stop once the engine is done.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from prefect.client.schemas.objects import State
from prefect.states import Cancelled

_held: ContextVar[list[BaseException] | None] = ContextVar("trainrelay.stops", default=None)


@contextmanager
def reraised() -> Iterator[None]:
    held: list[BaseException] = []
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)
        if held:
            raise held.pop()


def hold(stop: BaseException) -> State[Any]:
    if (held := _held.get()) is None:  # A worker started this flow, and will recover it.
        raise stop
    held.append(stop)
    return Cancelled(message="It was asked to stop.")
