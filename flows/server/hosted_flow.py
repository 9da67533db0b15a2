"""A Prefect flow that starts the embedded server if it has none, and sends the log to its page."""

import logging
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort, TerminationSignal
from prefect.logging.handlers import APILogHandler, APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from trainrelay.errors import TrainrelayError
from trainrelay.flows.server import addresses, embedded_prefect, login
from trainrelay.process import fork_server
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.secrets import redacting, without_credentials
from trainrelay.tasks import stops

P = ParamSpec("P")
T = TypeVar("T")

_NAME_PREFIX = "trainrelay-"


class HostedFlow(Flow[P, T]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:  # type: ignore[override]
        login.log_in_to_served()
        fork_server.start()
        with ExitStack() as stack:
            url = get_current_settings().api.url or ""
            if not url and FlowRunContext.get() is None:
                server = stack.enter_context(embedded_prefect.prefect_server())
                server.wait_until_ready()
                stack.enter_context(connected_to(server.url, server.token))
            elif addresses.is_served("prefect", url) and FlowRunContext.get() is None:
                stack.enter_context(connected_to(addresses.read()["prefect"], login.read_token()))
            try:
                with stops.reraised():
                    return super().__call__(*args, **kwargs)
            except Abort as abort:  # Someone has ended the flow run in Prefect.
                raise TrainrelayError(str(abort)) from None
            except TerminationSignal as stop:
                # As in Prefect, SIGTERM goes on to the caller's handler, which may end the process.
                flush()
                signal.raise_signal(stop.signal)
                raise

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().serialize_parameters({k: _public(v) for k, v in parameters.items()})


def _public(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_public(item) for item in value]
    is_text = isinstance(value, str | LoadedRecipe | Path)
    return without_credentials(str(value)) if is_text else value


def flow(function: Callable[P, T]) -> HostedFlow[P, T]:
    @wraps(function)
    def redacted(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            with redacting():
                return function(*args, **kwargs)
        except (KeyboardInterrupt, TerminationSignal) as stop:
            return stops.hold(stop)

    name = f"{_NAME_PREFIX}{function.__name__}"
    return HostedFlow(redacted, name=name, validate_parameters=False, persist_result=False)


@contextmanager
def connected_to(url: str, token: str) -> Iterator[None]:
    auth = login.auth_string(token)
    with temporary_settings({PREFECT_API_URL: f"{url}/api", PREFECT_API_AUTH_STRING: auth}):
        try:
            yield
        finally:
            flush()


def flush() -> None:
    """Send Prefect the task records and log lines that are still queued."""
    EventsWorker.drain_all(timeout=10)
    APILogWorker.drain_all(timeout=10)


class _FlowRunHandler(APILogHandler):
    def emit(self, record: logging.LogRecord) -> None:
        if FlowRunContext.get() is not None:
            _redact(record)
            super().emit(record)


def _edit_prefects_record(record: logging.LogRecord) -> bool:
    if str(getattr(record, "flow_name", "")).startswith(_NAME_PREFIX):
        _redact(record)
        if record.msg.startswith("Finished in state Cancelled"):  # Prefect logs it as an error.
            record.levelno, record.levelname = logging.INFO, "INFO"
    return True


def _redact(record: logging.LogRecord) -> None:
    """Changes the record in place, so that later handlers see no credentials either."""
    text, error = record.getMessage(), record.exc_info and record.exc_info[1]
    # The message of a TrainrelayError is complete, and Prefect's frames would bury it.
    if error and not isinstance(error, TrainrelayError):
        text += "\n" + "".join(traceback.format_exception(error))
    record.msg, record.args, record.exc_info = without_credentials(text), None, None


_logger = logging.getLogger("trainrelay")
_logger.addHandler(_FlowRunHandler(logging.INFO))
_logger.setLevel(_logger.level or logging.INFO)
for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_edit_prefects_record)
