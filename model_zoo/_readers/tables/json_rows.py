"""The rows of JSON Lines, or of a JSON array of records."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from trainrelay.model_zoo._readers.files import CHUNK, json_problem
from trainrelay.model_zoo._readers.tables.base import MAX_ROW_LENGTH, Line, TableFile, TableRow

_BETWEEN_RECORDS = re.compile("[\\s,\ufeff]+")
_FORM = "each line must be one JSON object, or the file one array of them"


def json_rows(source: TableFile, file: TextIO) -> Iterator[TableRow]:
    names: list[str] | None = None
    for line, record in _records(source, file):
        if not isinstance(record, dict):
            raise source.error(line, _FORM)
        if list(record) != names:
            names = list(record)
            text, label = (names[at] for at in source.positions(line, names))
        yield TableRow(line, record[text], record[label])


def _records(source: TableFile, file: TextIO) -> Iterator[tuple[Line, Any]]:
    """Decodes a record at a time, since `json.load` would take many times the file's size."""
    decode = json.JSONDecoder().raw_decode
    text, at, line, count, in_array = "", 0, 1, 0, False
    while True:
        if at == len(text):
            text, at = file.read(CHUNK), 0
            if not text:
                break
        if between := _BETWEEN_RECORDS.match(text, at):
            end = between.end()
        elif text[at] == ("]" if in_array else "["):
            end, in_array = at + 1, not in_array
        else:
            where = f"{line} (record {count + 1})" if in_array else line
            try:
                record, end = decode(text, at)
            except (ValueError, RecursionError) as error:
                if _may_go_on(error):
                    if len(text) - at > MAX_ROW_LENGTH:
                        raise source.too_long(where) from None
                    if more := file.read(max(CHUNK, len(text) - at)):
                        text, at = text[at:] + more, 0
                        continue
                fault = f"{_FORM}, but this cannot be read: {json_problem(error)}"
                raise source.error(where, fault) from None
            if end - at > MAX_ROW_LENGTH:
                raise source.too_long(where)
            count += 1
            yield where, record
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise source.error(line, "the array has no closing ], so the file seems half written")


def _may_go_on(error: Exception) -> bool:
    """Whether the decoder only ran out of text, in a string or in a word such as -Infinity."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
    )
