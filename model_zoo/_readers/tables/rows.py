"""The texts and labels of a table, read a row at a time."""

import functools
import itertools
import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from trainrelay.errors import DataError
from trainrelay.model_zoo._readers.files import CHUNK, HALF_CHARACTER, open_text
from trainrelay.model_zoo._readers.spelling import to_nfc
from trainrelay.model_zoo._readers.tables.csv_rows import csv_rows
from trainrelay.model_zoo._readers.tables.file import Line, TableFile, TableRow
from trainrelay.model_zoo._readers.tables.json_rows import json_rows

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)

_FLOAT = re.compile(r"-?\d{1,15}(\.\d+|(\.\d+)?[eE][-+]\d\d?)")


def read_rows(source: TableFile, limit: int | None = None) -> Iterator[TableRow]:
    """Gives each text and label as a string.

    What follows the first `limit` rows may be anything, such as a row that is half written.
    """
    rows = json_rows if source.path.suffix.lower() in _JSON_SUFFIXES else csv_rows
    with open_text(source.path, "strict" if limit is None else "replace") as file:
        if not any(map(str.strip, iter(functools.partial(file.read, CHUNK), ""))):
            raise DataError(f"{source.path} is empty")
        file.seek(0)
        line = None
        for line, text, label, is_open in itertools.islice(rows(source, file), limit):
            text, label = _cell(source, line, 0, text), _cell(source, line, 1, label)
            yield TableRow(line, text, _without_decimals(label), is_open)
    if line is None:
        raise DataError(f"{source.path} has {'a header but ' if rows is csv_rows else ''}no rows")


def _cell(source: TableFile, line: Line, column: int, value: Any) -> str:
    if isinstance(value, list | dict):
        fault = f"must be one value, not {reprlib.repr(value):.60}"
    elif value is None or value != value or not (cell := str(value).strip()):
        fault = "is empty; fill it in, or delete the row"
    elif not cell.isascii() and (half := HALF_CHARACTER.search(cell)):
        # A tokenizer would stop on it, and name no row.
        fault = f"holds half a character, {half[0]!a}; delete that"
    else:
        return to_nfc(cell) if isinstance(value, str) else json.dumps(value)
    raise source.error(line, f"{source.columns[column]!r} {fault}")


def _without_decimals(label: str) -> str:
    """A column of integers comes back from pandas as 1.0, and from NumPy as 1.0e+00."""
    is_whole = _FLOAT.fullmatch(label) and float(label).is_integer()
    return str(int(float(label))) if is_whole else label
