"""Sends trainrelay's log to the flow run's page, and keeps credentials off that page."""

import logging
import traceback

from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler

from trainrelay.errors import TrainrelayError
from trainrelay.secrets import without_credentials

FLOW_NAME_PREFIX = "trainrelay-"


class _FlowRunHandler(APILogHandler):
    def emit(self, record: logging.LogRecord) -> None:
        if FlowRunContext.get() is not None:
            _redact(record)
            super().emit(record)


def install() -> None:
    logger = logging.getLogger("trainrelay")
    logger.addHandler(_FlowRunHandler(logging.INFO))
    logger.setLevel(logger.level or logging.INFO)
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_edit_prefects_record)


def _edit_prefects_record(record: logging.LogRecord) -> bool:
    if str(getattr(record, "flow_name", "")).startswith(FLOW_NAME_PREFIX):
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
