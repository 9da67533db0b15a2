"""Gives a flow a Prefect server when it has none, and sends trainrelay's log to its page."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

from prefect import Flow, get_client
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogHandler, APILogWorker
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from trainrelay.flows import embedded
from trainrelay.process import spawn
from trainrelay.recipe.load import Source

P = ParamSpec("P")
T = TypeVar("T")


class HostedFlow(Flow[P, T]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:  # type: ignore[override]
        spawn.start()
        with ExitStack() as stack:
            if not get_current_settings().api.url and FlowRunContext.get() is None:
                server = stack.enter_context(embedded.prefect_server())
                server.wait_until_ready()
                stack.enter_context(using(server.url))
            return super().__call__(*args, **kwargs)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        plain = {key: str(v) if isinstance(v, Source) else v for key, v in parameters.items()}
        return super().serialize_parameters(plain)


def flow(function: Callable[P, T]) -> HostedFlow[P, T]:
    name = f"trainrelay-{function.__name__}"
    return HostedFlow(function, name=name, validate_parameters=False, persist_result=False)


@contextmanager
def using(url: str) -> Iterator[None]:
    with temporary_settings({PREFECT_API_URL: f"{url}/api"}):
        try:
            yield
        finally:
            flush()


def unreachable() -> Exception | None:
    """What keeps Prefect's server from answering."""
    with get_client(sync_client=True) as client:
        return client.api_healthcheck()


def flush() -> None:
    """Send Prefect the task records and log lines that are still queued."""
    EventsWorker.drain_all(timeout=10)
    APILogWorker.drain_all(timeout=10)


class _ToFlowRun(APILogHandler):
    def emit(self, record: logging.LogRecord) -> None:
        if FlowRunContext.get() is not None:
            super().emit(record)


_logger = logging.getLogger("trainrelay")
_logger.addHandler(_ToFlowRun(logging.INFO))
_logger.setLevel(_logger.level or logging.INFO)
