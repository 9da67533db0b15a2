"""What a command returns, how that is printed, and the exit code."""

import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TextIO

from trainrelay import telemetry
from trainrelay.errors import Interrupted, TrainrelayError, headline
from trainrelay.flows.server import login
from trainrelay.store.status import RunOutcome

_CONTROL = re.compile(r"(?!\x1b\[[\d;]*m)[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class CommandResult:
    data: dict[str, Any]
    """What --json prints."""
    text: str = ""
    """What is printed without --json."""
    error: TrainrelayError | None = None
    advice: str = ""
    """What to do about the error."""
    is_continued: bool = False
    """Whether the command has printed the start of the JSON object, which `data` completes."""


CommandOutput = CommandResult | Iterator[CommandResult] | None
"""A command that keeps running, such as `serve`, yields its result. --help gives None."""


@dataclass
class CommandFailed(Exception):
    """Ends a command that has failed but still has a result to print."""

    result: CommandResult


class Terminated(BaseException):
    """Raised on SIGTERM, as KeyboardInterrupt is on SIGINT."""


def as_trainrelay_error(error: BaseException) -> TrainrelayError:
    """Only an exception that trainrelay did not foresee gets a traceback in its message."""
    if isinstance(error, TrainrelayError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted(signal.SIGINT)
    if not isinstance(error, Exception):
        return Interrupted(signal.SIGTERM)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return TrainrelayError(f"{headline(error)}\n{trace}")


def escape_controls(text: str) -> str:
    """`text` with nothing that a terminal obeys, but for tabs, line breaks and colours."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def run_and_exit(command: Callable[[], CommandOutput], as_json: bool) -> NoReturn:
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
            output = command() or CommandResult({})
            for result in [output] if isinstance(output, CommandResult) else output:
                json_is_due, as_json = as_json, False  # standard output gets one object at most
                _print(result, json_is_due, out)
    except CommandFailed as failure:
        _print(result := failure.result, as_json, out)
    except BaseException as error:
        _print(result := CommandResult({}, error=as_trainrelay_error(error)), as_json, out)
    # Everything is stored by now, and the libraries take seconds to tear themselves down.
    os._exit(result.error.exit_code if result.error else 0)


def _print(result: CommandResult, as_json: bool, out: TextIO) -> None:
    outcome = RunOutcome.of(result.error)
    data = {"error": None} | result.data | (outcome._asdict() if outcome.error else {})
    with suppress(BrokenPipeError):
        if as_json:
            print(json.dumps(data, allow_nan=False)[result.is_continued :], file=out)
        elif result.text:
            print(escape_controls(result.text), file=out)
        out.flush()
    with suppress(BrokenPipeError):
        if outcome.error:
            prefix = "" if isinstance(result.error, Interrupted) else "error: "
            text = f"{prefix}{outcome.error['message']}\n{result.advice}".strip()
            print(escape_controls(text), file=sys.stderr)
        sys.stderr.flush()


def _terminate(*_: object) -> None:
    raise Terminated
