"""The rows of JSON Lines, or of a JSON array of records."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from trainrelay.tables.base import (
    MAX_ROW_LENGTH,
    NOT_UTF8,
    TOO_LONG,
    InputRow,
    Line,
    column_names,
    has_bad_bytes,
    repeated_column,
)

_CHUNK = 2**16  # characters
_BETWEEN_RECORDS = re.compile("[\\s,\ufeff]+")
# A line such as [1, 2] is one bad row, and not an array of two.
_OPENS_ARRAY = re.compile(r"\[\s*([{\]]|\Z)")
_FORM = "each line must be one JSON object, or the file one array of them"


def read_json(file: TextIO, expected: Sequence[str]) -> Iterator[InputRow]:
    written: list[str] = []
    names: list[str] = []
    repeated = None
    for line, record, problem in json_records(file):
        if not problem and list(record) != written:
            names = column_names(written := list(record), expected)
            repeated = repeated_column(names)
        if problem := problem or repeated:
            yield InputRow(line, {}, problem)
        else:
            yield InputRow(line, dict(zip(names, record.values(), strict=True)))


def json_records(file: TextIO) -> Iterator[InputRow]:
    """Decodes a record at a time, since `json.load` would take many times the file's size.

    It goes on after a line that cannot be read, except in an array, where lines mean nothing.
    """
    decode = json.JSONDecoder().raw_decode
    text, at, line, count, in_array = "", 0, 1, 0, False
    while True:
        if at == len(text):
            text, at = file.read(_CHUNK), 0
            if not text:
                break
        if between := _BETWEEN_RECORDS.match(text, at):
            end = between.end()
        elif text[at] == "]" if in_array else _OPENS_ARRAY.match(text, at):
            end, in_array = at + 1, not in_array
        else:
            where: Line = f"{line} (record {count + 1})" if in_array else line
            try:
                record, end = decode(text, at)
                problem = _problem(record, text[at:end])
            except (ValueError, RecursionError) as error:
                is_too_long = _may_go_on(error) and len(text) - at > MAX_ROW_LENGTH
                wanted = max(_CHUNK, len(text) - at)
                if _may_go_on(error) and not is_too_long and (more := file.read(wanted)):
                    text, at = text[at:] + more, 0
                    continue
                problem = f"{_FORM}, but this cannot be read: {json_problem(error)}"
                problem = TOO_LONG if is_too_long else problem
                if has_bad_bytes(text[at : at + 80]):
                    problem = NOT_UTF8
                if in_array:
                    yield InputRow(where, {}, f"{problem}. The rest of the array was not read")
                    return
                while not (end := text.find("\n", at) + 1) and text:
                    text, at = file.read(_CHUNK), 0
            count += 1
            yield InputRow(where, {} if problem else record, problem)
        line, at = line + text.count("\n", at, end), end
    if in_array:
        yield InputRow(line, {}, "the array has no closing ], so the file seems half written")


def json_problem(error: ValueError | RecursionError) -> str:
    """Why Python's JSON parser gave up."""
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    if isinstance(error, RecursionError):
        return "it is nested too deeply; the limit is about 1,000 levels"
    return f"a number is too long; the limit is {sys.get_int_max_str_digits():,} digits"


def _problem(record: Any, text: str) -> str | None:
    if len(text) > MAX_ROW_LENGTH:
        return TOO_LONG
    if has_bad_bytes(text):
        return NOT_UTF8
    return None if isinstance(record, dict) else _FORM


def _may_go_on(error: Exception) -> bool:
    """Whether the decoder only ran out of text, in a string or in a word such as -Infinity."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
    )
