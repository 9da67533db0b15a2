"""The rows of a CSV file, whatever its delimiter."""

import csv
import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from trainrelay.model_zoo._readers.tables.base import TableFile, TableRow
from trainrelay.tables.base import MAX_ROW_LENGTH, TOO_LONG, column_keys
from trainrelay.tables.csv_file import HEADER_WITHIN, count_cells, find_header

_OFTEN_UNQUOTED = "\t|"
_BY_CHANCE = 100
_QUOTE_IT = (
    "put quotes around the whole text and double those inside it, or give data.prepare "
    "`quotes: false` if quotes are only text"
)


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]
    raw: list[str]  # the lines as they were read


def csv_rows(source: TableFile, file: TextIO) -> Iterator[TableRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    lines = _lines(source, file)
    blank, first = next(((at, line) for at, line in enumerate(lines) if line.strip()), (0, ""))
    top = [first, *itertools.islice(lines, HEADER_WITHIN - 1)]
    above, delimiter = find_header(top, source.columns)
    rows = _split(source, itertools.chain(top[above:], lines), blank + above + 1, delimiter)
    line, header, _ = next(rows, (blank + above + 1, [], []))
    (text, label), width = source.positions(line, header), count_cells(header)
    labels: set[str] = set()
    joins = _JoinedRows(delimiter)
    for row in rows:
        line, cells, _ = row
        # A row with a label that has been seen is no header, which spares most rows the test.
        has_new_label = len(cells) <= label or cells[label] not in labels
        if has_new_label and _is_header(source, cells, header):
            (text, label), width = source.positions(line, cells), count_cells(cells)
            continue
        is_open = not row.raw[-1].endswith("\n")
        if len(cells) <= max(text, label) or any(map(str.strip, cells[width:])):
            fault = f"the header has {width} cells, but this row has {len(cells)}"
            if is_open and len(cells) < width:
                raise source.error(line, f"{fault}; it seems half written. Finish it, or delete it")
            fault += f"; put quotes around a text that holds {delimiter!r} or a line break"
            raise source.error(line, fault, delimiter in _OFTEN_UNQUOTED and '"' in row.raw[0])
        if source.quotes is None and len(row.raw) > 1:
            joins.add_multiline(row, width, label)
        labels.add(cells[label])
        yield TableRow(line, cells[text], cells[label], is_open)
    joins.refuse(source, labels)


class _MultilineCell(NamedTuple):
    begins: int
    ends: int
    labels: Counter[str]
    """What the lines that would be rows of their own hold in the label's column."""
    is_regular: bool
    """Whether every line has the header's cells."""

    def looks_like_rows(self, known: set[str]) -> bool:
        # Stray quotes may have swallowed every row of a class, so a word that recurs counts.
        like_labels = sum(
            count
            for each, count in self.labels.items()
            if each in known or (self.is_regular and count > 1 and each[:1].strip())
        )
        others = self.labels.total() - like_labels
        return like_labels >= others if self.is_regular else like_labels > others


class _JoinedRows:
    """Tells the rows between two stray quotes from one text of several lines."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self._suspects: list[_MultilineCell] = []
        self._texts = self._irregular = 0

    def add_multiline(self, row: _CsvRow, width: int, label: int) -> None:
        parts = [line.rstrip("\n").split(self._delimiter) for line in row.raw if line.strip()]
        is_regular = all(len(cells) >= width >= count_cells(cells) for cells in parts)
        self._texts += 1
        self._irregular += not is_regular
        found = [cells[label] if cells[max(1, label) :] else "" for cells in parts]
        # In "so-so, bad" the space shows prose, unless the row's real label has one before it too.
        if all(each.startswith(" ") for each in found):
            found = [each.lstrip() for each in found]
        found.pop(0 if found[0] == row.cells[label] else -1)
        if is_regular or any(found):
            ends = row.line + len(row.raw) - 1
            self._suspects.append(_MultilineCell(row.line, ends, Counter(found), is_regular))

    def refuse(self, source: TableFile, labels: set[str]) -> None:
        joined = [each for each in self._suspects if each.looks_like_rows(labels)]
        # Among very many texts of several lines, a few look like rows by chance.
        are_many = len(joined) * _BY_CHANCE > self._texts
        # Prose has a row's commas on every line at times, but hardly ever its tabs.
        if are_many or (self._delimiter == "\t" and self._suspects and not self._irregular):
            begins, ends, _, _ = (joined if are_many else self._suspects)[0]
            fault = (
                f"the quotes on lines {begins} and {ends} make one text of lines that look like "
                f"rows. If it is one text, give data.prepare `quotes: true`; else {_QUOTE_IT}"
            )
            raise source.error(begins, fault, are_many and self._delimiter in _OFTEN_UNQUOTED)


def _lines(source: TableFile, file: TextIO) -> Iterator[str]:
    lines = iter(functools.partial(file.readline, MAX_ROW_LENGTH + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_LENGTH:
            raise source.error(number, TOO_LONG)
        yield line.lstrip("\ufeff") if source.joined else line


def _split(source: TableFile, lines: Iterator[str], line: int, delimiter: str) -> Iterator[_CsvRow]:
    """The rows that are not empty. `line` is the number of the first of `lines`."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        length = 0
        for each in lines:
            length = len(each) + (length if taken else 0)
            if length > MAX_ROW_LENGTH:
                raise csv.Error(f"its row passes the limit of {MAX_ROW_LENGTH:,} characters")
            taken.append(each)
            yield each

    quoting: Any = csv.QUOTE_NONE if source.quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(
        take(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _CsvRow(line, cells, taken)
            line, taken = line + len(taken), []
    except csv.Error as error:
        # A quote that opens in an unfinished last line may yet be closed.
        is_cut = "end of data" in str(error) and not taken[0].endswith("\n")
        fault = f"a quote is out of place ({error}); {_QUOTE_IT}"
        raise source.error(line, fault, delimiter in _OFTEN_UNQUOTED and not is_cut) from None


def _is_header(source: TableFile, cells: list[str], first_header: list[str]) -> bool:
    if source.joined:
        return {*column_keys(source.columns)} <= {*column_keys(cells)}
    return column_keys(cells) == column_keys(first_header)
