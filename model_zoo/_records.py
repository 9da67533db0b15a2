"""The texts and labels in a CSV or JSON Lines file."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainrelay.errors import DataError, suggestion
from trainrelay.model_zoo._files import read_text
from trainrelay.model_zoo._splits import composed

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20
_LONGEST_FIELD = 2**31 - 1
# What JSON holds of an emoji that was cut in two. A tokenizer stops on it, and names no row.
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")

_Rows = Iterator[tuple[int, list[Any]]]


class Record(NamedTuple):
    line: int
    text: str
    label: str


def read_records(path: Path, text: str, label: str, limit: int | None = None) -> list[Record]:
    """`text` and `label` name the columns, in any case.

    What follows the first `limit` rows may be anything, such as a row that is half written.
    """
    content = read_text(path, "strict" if limit is None else "replace")
    if not content.strip():
        raise DataError(f"{path} is empty")
    reader = _json_rows if path.suffix.lower() in JSON_SUFFIXES else _csv_rows
    records = []
    for line, values in itertools.islice(reader(path, content, (text, label)), limit):
        where = f"{path}:{line}"
        records.append(Record(line, _cell(where, text, values[0]), _cell(where, label, values[1])))
    if not records:
        raise DataError(f"{path} has a header but no rows")
    return records


def _cell(where: str, column: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise DataError(f"{where}: {column!r} must be one value, not {json.dumps(value)[:60]}")
    if value is None or value != value or not str(value).strip():
        raise DataError(f"{where}: {column!r} is empty; fill it in, or delete the row")
    if half := _HALF_CHARACTER.search(str(value)):
        raise DataError(f"{where}: {column!r} holds half a character, {half[0]!a}; delete that")
    return composed(value.strip()) if isinstance(value, str) else json.dumps(value)


def _folded(names: Sequence[str]) -> list[str]:
    return [composed(name).strip().casefold() for name in names]


def _positions(where: str, names: Sequence[str], columns: Sequence[str]) -> list[int]:
    known = _folded(names)
    for column, wanted in zip(columns, _folded(columns), strict=True):
        if known.count(wanted) > 1:
            raise DataError(f"{where}: there are two columns named {column!r}")
        if wanted not in known:
            raise DataError(
                f"{where}: there is no column {column!r} (data.prepare's `text` and `label` name "
                f"the columns){suggestion(column, [name[:40] for name in names])}"
            )
    return [known.index(wanted) for wanted in _folded(columns)]


def _json_rows(path: Path, content: str, columns: Sequence[str]) -> _Rows:
    # Not splitlines(): it also breaks at separators that JSON allows inside a string.
    for line, source in enumerate(content.split("\n"), 1):
        if not source.strip():
            continue
        try:
            row = json.loads(source)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{path}:{line}: each line must be one JSON object: {error.msg}"
            ) from None
        if not isinstance(row, dict):
            raise DataError(f"{path}:{line}: each line must be one JSON object")
        values = list(row.values())
        yield line, [values[at] for at in _positions(f"{path}:{line}", list(row), columns)]


def _csv_rows(path: Path, content: str, columns: Sequence[str]) -> _Rows:
    csv.field_size_limit(_LONGEST_FIELD)
    lines = io.StringIO(content).readlines()
    above, delimiter = _find_header(lines, columns)
    rows = _split(path, lines, above, delimiter)
    line, header = next(rows, (above + 1, []))
    positions = _positions(f"{path}:{line}", header, columns)
    width = max(at for at, name in enumerate(header) if name.strip()) + 1
    for line, cells in rows:
        if _folded(cells) == _folded(header):  # files joined end to end
            continue
        if len(cells) <= max(positions) or any(cell.strip() for cell in cells[width:]):
            raise DataError(
                f"{path}:{line}: the header has {width} cells, but this row has {len(cells)}; "
                f"put quotes around a text that holds {delimiter!r} or a line break"
            )
        yield line, [cells[at] for at in positions]


def _find_header(lines: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """The line and the delimiter that give most of `columns`: a title may stand above them."""

    def fit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        above, delimiter = candidate
        cells = next(csv.reader([lines[above]], delimiter=delimiter, skipinitialspace=True))
        return len({*_folded(cells)} & {*_folded(columns)}), -above, len(cells)

    first = next(at for at, line in enumerate(lines) if line.strip())
    candidates = range(first, min(len(lines), first + _HEADER_WITHIN))
    return max(((at, delimiter) for at in candidates for delimiter in _DELIMITERS), key=fit)


def _split(path: Path, lines: list[str], above: int, delimiter: str) -> _Rows:
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}:{line}: a quote is out of place ({error}); put quotes around the whole text, "
            "and double those inside it"
        ) from None
