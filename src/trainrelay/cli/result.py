"""How every command ends: what it prints, and its exit code."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TextIO

from trainrelay import telemetry
from trainrelay.errors import Interrupted, TrainrelayError, headline
from trainrelay.flows.server import login
from trainrelay.secrets import without_credentials


@dataclass
class CommandResult:
    data: dict[str, Any]
    text: str = ""
    error: TrainrelayError | None = None
    advice: str = ""
    then: Callable[[], None] | None = None
    """What goes on after the answer is printed."""


class Terminated(BaseException):
    """SIGTERM, as KeyboardInterrupt is SIGINT."""


def as_trainrelay_error(error: BaseException) -> TrainrelayError:
    """Any ending as one of trainrelay's errors. Only a bug gets a traceback."""
    if isinstance(error, TrainrelayError):
        return error
    if not isinstance(error, Exception):
        return Interrupted(
            signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM
        )
    trace = "".join(traceback.format_exception(error)).rstrip()
    return TrainrelayError(f"{headline(error)}\n{trace}")


def run_and_exit(command: Callable[[], CommandResult | None], as_json: bool) -> NoReturn:
    telemetry.turn_off()
    signal.signal(signal.SIGTERM, _terminate)
    # A shell starts a background job with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    out = sys.stdout
    for stream in (out, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        login.log_in_to_served()
        with redirect_stdout(sys.stderr if as_json else out):
            answer = command() or CommandResult({})
    except BaseException as error:
        answer = CommandResult({}, error=as_trainrelay_error(error))
    _print(answer, as_json, out)
    if answer.then:
        try:
            answer.then()
        except BaseException as error:
            answer = CommandResult({}, error=as_trainrelay_error(error))
            _print(answer, False, out)
    # Everything is stored by now, and the libraries take seconds to tear themselves down.
    os._exit(answer.error.exit_code if answer.error else 0)


def _print(answer: CommandResult, as_json: bool, out: TextIO) -> None:
    data = {"error": None} | answer.data
    if error := answer.error:
        message = without_credentials(str(error))
        data |= {"status": error.status, "error": {"kind": error.kind, "message": message}}
    with suppress(BrokenPipeError):
        if as_json or answer.text:
            print(json.dumps(data, allow_nan=False) if as_json else answer.text, file=out)
        out.flush()
    with suppress(BrokenPipeError):
        if error:
            prefix = "" if isinstance(error, Interrupted) else "error: "
            print(f"{prefix}{message}\n{answer.advice}".strip(), file=sys.stderr)
        sys.stderr.flush()


def _terminate(*_: object) -> None:
    raise Terminated
