"""How every task is run."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE

from trainrelay.runs.retries import Retries
from trainrelay.secrets import redacting

P = ParamSpec("P")
T = TypeVar("T")

# Prefect counts retries from the task's start. trainrelay counts from the last progress.
_UNCOUNTED = 9999


def as_task(work: Callable[P, T], name: str, retries: Retries) -> Task[P, T]:
    """`work` as a task whose run is called `name`, and which is retried as `retries` decides."""

    def again(task: Any, task_run: Any, state: Any) -> bool:
        return retries.again(state.data)

    @wraps(work)
    def redacted(*args: P.args, **kwargs: P.kwargs) -> T:
        with redacting():
            return work(*args, **kwargs)

    return Task(
        redacted,
        name=work.__name__.strip("_"),
        # As a function, because Prefect would take braces in a text for a template.
        task_run_name=lambda: name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=_UNCOUNTED,
        retry_delay_seconds=0,
        retry_condition_fn=again,
    )
