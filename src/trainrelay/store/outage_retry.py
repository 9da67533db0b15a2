"""Repeats calls to a store for as long as it is out."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import tenacity

from trainrelay.errors import Outage
from trainrelay.store.base import Run

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_REMIND_SECONDS = 30


class OutageRetry:
    """Repeats a call while the store is out, for up to `seconds`, and says that it does."""

    def __init__(self, seconds: float, on_wait: Callable[[], None] | None = None) -> None:
        self.seconds, self.on_wait = seconds, on_wait
        self.at_risk: Callable[[], str] = str
        self._waiting: set[int] = set()

    @property
    def waiting(self) -> bool:
        """Whether any thread is waiting for the store."""
        return bool(self._waiting)

    def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        reminded = -float("inf")

        def remind(state: tenacity.RetryCallState) -> None:
            nonlocal reminded
            self._waiting.add(threading.get_ident())
            if self.on_wait:
                self.on_wait()
            speaks = min(self._waiting.copy()) == threading.get_ident()  # one for all
            if speaks and time.monotonic() - reminded > _REMIND_SECONDS and state.outcome:
                reminded = time.monotonic()
                left = self.seconds - (state.seconds_since_start or 0)
                problem = state.outcome.exception()
                log.warning("%s. Trying again for up to %.0f s%s", problem, left, self.at_risk())

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Outage),
            stop=lambda state: (state.seconds_since_start or 0) >= self.seconds,
            wait=tenacity.wait_exponential(0.1, max=3),
            before_sleep=remind,
            reraise=True,
        )
        try:
            result = retrying(function, *args, **kwargs)
        finally:
            self._waiting.discard(threading.get_ident())
        if reminded > -float("inf"):
            log.info("the store answers again")
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return OutageRetry, (self.seconds, self.on_wait)


class _RetryingProxy:
    def __init__(self, inner: Any, outage_retry: OutageRetry) -> None:
        self.inner, self.outage_retry = inner, outage_retry

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.inner, name)
        if name == "files":
            return _RetryingProxy(found, self.outage_retry)
        if callable(found):
            return lambda *args, **kwargs: self.outage_retry(found, *args, **kwargs)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return _RetryingProxy, (self.inner, self.outage_retry)


def with_retry(run: Run, outage_retry: OutageRetry) -> Run:
    """`run`, with every call to it and to its files made through `outage_retry`."""
    return cast(Run, _RetryingProxy(without_retry(run), outage_retry))


def without_retry(run: Run) -> Run:
    return run.inner if isinstance(run, _RetryingProxy) else run
