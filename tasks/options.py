"""How every task is run."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import TerminationSignal
from prefect.states import Cancelled

from trainrelay.errors import Interrupted
from trainrelay.runs.retries import RetryPolicy
from trainrelay.secrets import redacting

P = ParamSpec("P")
T = TypeVar("T")

# Prefect counts retries from the task's start. trainrelay counts from the last progress.
_UNCOUNTED = 9999
_STOPS = (TerminationSignal, KeyboardInterrupt, Interrupted)


def as_task(work: Callable[P, T], name: str, retries: RetryPolicy) -> Callable[P, T]:
    """`work` as a task whose run is called `name`, and which is retried as `retries` decides."""
    # Prefect takes a request to stop for a crash, so it is carried around the task's engine.
    stops: list[BaseException] = []

    def again(task: Any, task_run: Any, state: Any) -> bool:
        try:
            return retries.again(state.data)
        except _STOPS as stop:
            stops.append(stop)
            return False

    @wraps(work)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            with redacting():
                return work(*args, **kwargs)
        except _STOPS as stop:
            stops.append(stop)
            return Cancelled(message="It was asked to stop.")

    task = Task(
        attempt,
        name=work.__name__.strip("_"),
        # As a function, because Prefect would take braces in a text for a template.
        task_run_name=lambda: name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=_UNCOUNTED,
        retry_delay_seconds=0,
        retry_condition_fn=again,
    )

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            result: T = task(*args, **kwargs)
            return result
        finally:
            if stops:
                raise stops.pop()

    return call
