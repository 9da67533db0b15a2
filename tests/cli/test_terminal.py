"""A file's name, a cell or a line of a log may hold codes that a terminal would obey."""

import io
import logging

from trainrelay.cli import result
from trainrelay.cli.console import Display
from trainrelay.errors import DataError

GIVEN = "é\t\x1b[31mred\x1b[0m\n\x1b[2J\x1b]0;title\x07\rover\x9b"
SHOWN = "é\t\x1b[31mred\x1b[0m\n" + r"\x1b[2J\x1b]0;title\x07\x0dover\x9b"


def test_only_colours_reach_the_terminal(capsys):
    out = io.StringIO()
    result._print(result.CommandResult({}, GIVEN, DataError(GIVEN)), False, out)
    Display().emit(logging.makeLogRecord({"msg": GIVEN, "levelno": logging.WARNING}))

    assert out.getvalue() == f"{SHOWN}\n" and capsys.readouterr().err.count(SHOWN) == 2
