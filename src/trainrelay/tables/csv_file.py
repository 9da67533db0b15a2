"""The rows of a CSV file, whatever its delimiter. Cells stay text, so that 007 and NA survive."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from trainrelay.errors import DataError
from trainrelay.tables.base import (
    MAX_ROW_LENGTH,
    NOT_UTF8,
    TOO_LONG,
    InputRow,
    column_keys,
    column_names,
    has_bad_bytes,
    repeated_column,
)

HEADER_WITHIN = 20
_DELIMITERS = ",;\t|"


class _Layout(NamedTuple):
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter, as in a file that was typed."""
    names: list[str]
    width: int
    """How many cells a row has, without the unnamed ones at the end."""


def read_csv(
    path: Path, file: TextIO, expected: Sequence[str]
) -> tuple[list[str], Iterator[InputRow]]:
    """The names of the columns, and the rows. A column without a name is left out."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH + 1))
    lines = itertools.dropwhile(lambda each: not each[1].strip(" \t\r\n,;"), _lines(file))
    if not (top := list(itertools.islice(lines, HEADER_WITHIN))):
        raise DataError(f"{path} is empty")
    if "\0" in top[0][1]:
        raise DataError(f"{path}:{top[0][0]}: {NOT_UTF8}, in CSV, JSON Lines or Parquet")
    above, delimiter = find_header([text for _, text in top], expected)
    line, header = top[above]
    lines_left = itertools.chain(top[above:], lines)
    spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")
    _, cells, problem = next(_split(lines_left, _Layout(delimiter, spaced, [], 0)))
    names = column_names(cells, expected)
    if problem := problem or repeated_column(names):
        raise DataError(f"{path}:{line}: {problem}")
    layout = _Layout(delimiter, spaced, names, count_cells(names))
    return [name for name in names if name], _rows(lines_left, layout, cells)


def find_header(lines: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """The line and the delimiter that give most of `columns`: a title may stand above them."""

    def fit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        above, delimiter = candidate
        cells = next(csv.reader([lines[above]], delimiter=delimiter, skipinitialspace=True), [])
        return len({*column_keys(cells)} & {*column_keys(columns)}), -above, len(cells)

    return max(itertools.product(range(len(lines)), _DELIMITERS), key=fit)


def count_cells(cells: list[str]) -> int:
    """How many cells there are, without the empty ones at the end."""
    return max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _rows(
    lines: Iterator[tuple[int, str]], layout: _Layout, header: list[str]
) -> Iterator[InputRow]:
    width = layout.width
    for line, cells, problem in _split(lines, layout):
        # In a table of one column, "" is how an empty cell is told from an empty line.
        is_empty = not any(map(str.strip, cells)) and not (cells == [""] and width == 1)
        if problem:
            yield InputRow(line, {}, problem)
        elif is_empty or (cells == header and width > 1):  # files may be joined end to end
            continue
        elif len(cells) < width or any(map(str.strip, cells[width:])):
            problem = f"the header has {width} cells, but this row has {len(cells)}"
            advice = f"put quotes around a text that holds {layout.delimiter!r} or a line break"
            yield InputRow(line, {}, f"{problem}; {advice}")
        else:
            row = dict(zip(layout.names, cells, strict=False))
            row.pop("", None)
            yield InputRow(line, row)


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Of a line that is too long, only enough is kept to show that it is."""
    for number in itertools.count(1):
        line = rest = file.readline(MAX_ROW_LENGTH + 1)
        if not line:
            return
        while len(rest) > MAX_ROW_LENGTH and not rest.endswith("\n"):
            rest = file.readline(MAX_ROW_LENGTH + 1)
        yield number, line.lstrip("\ufeff")


def _split(
    lines: Iterator[tuple[int, str]], layout: _Layout
) -> Iterator[tuple[int, list[str], str | None]]:
    """Each row's line, cells and problem. A stray quote does not swallow the rows after it."""
    taken: list[tuple[int, str]] = []
    again: list[tuple[int, str]] = []

    def take() -> Iterator[str]:
        length = 0
        while each := again.pop() if again else next(lines, None):
            length = len(each[1]) + (length if taken else 0)
            taken.append(each)
            if length > MAX_ROW_LENGTH:
                raise csv.Error(TOO_LONG if len(taken) == 1 else "it is never closed")
            yield each[1]

    while True:
        try:
            for cells in csv.reader(
                take(), delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True
            ):
                if len(taken) > 1 and all(_is_plain_tsv(text, layout) for _, text in taken):
                    yield from (_as_plain_tsv(*each) for each in taken)
                elif any(has_bad_bytes(text) for _, text in taken):
                    yield taken[0][0], [], NOT_UTF8
                else:
                    yield taken[0][0], cells, None
                taken.clear()
            return
        except csv.Error as error:
            (line, text), *swallowed = taken
            if str(error) == TOO_LONG:
                yield line, [], TOO_LONG
            elif _is_plain_tsv(text, layout):
                yield _as_plain_tsv(line, text)
            else:
                advice = "put quotes around the whole text and double those inside it"
                yield line, [], f"a quote is out of place ({error}); {advice}"
            # These are split one by one, so that no line is read more than three times.
            for each in swallowed[:-1]:
                yield from _split(iter([each]), layout)
            again.extend(swallowed[-1:])
            taken.clear()


def _is_plain_tsv(text: str, layout: _Layout) -> bool:
    """Many programs write TSV in which a quote is only text."""
    return layout.delimiter == "\t" and 0 < text.count("\t") == len(layout.names) - 1


def _as_plain_tsv(line: int, text: str) -> tuple[int, list[str], str | None]:
    return line, text.rstrip("\n").split("\t"), NOT_UTF8 if has_bad_bytes(text) else None
