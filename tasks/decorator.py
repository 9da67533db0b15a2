"""`@task` makes a Prefect task with trainrelay's retries, stops and masking of secrets."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import TerminationSignal

from trainrelay.errors import Interrupted
from trainrelay.runs.retries import RetryPolicy
from trainrelay.secrets import redacting
from trainrelay.tasks import stops

P = ParamSpec("P")
T = TypeVar("T")

_STOPS = (TerminationSignal, KeyboardInterrupt, Interrupted)
_policy: ContextVar[RetryPolicy] = ContextVar("trainrelay.retry_policy")


def task(task_run_name: str | Callable[..., str]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    return lambda function: _RetryingTask(
        _guard(function),
        task_run_name=task_run_name,
        cache_policy=NO_CACHE,
        persist_result=False,
        # Prefect counts retries from the task's start, and the policy from the last progress.
        retries=9999,
        retry_delay_seconds=0,
        retry_condition_fn=_wait_to_retry,
    )


class _RetryingTask(Task[..., Any]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = _policy.set(RetryPolicy.for_task(args))
        try:
            with stops.reraised():
                return super().__call__(*args, **kwargs)
        finally:
            _policy.reset(token)


def _guard(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            with redacting():
                return function(*args, **kwargs)
        except _STOPS as stop:
            return stops.hold(stop)

    return guarded


def _wait_to_retry(task: Any, task_run: Any, state: Any) -> bool:
    try:
        return _policy.get().wait_to_retry(state.data)
    except _STOPS as stop:
        stops.hold(stop)
        return False
