"""The texts and labels of a table, held in little more memory than the file's size."""

import functools
import itertools
import json
import re
import reprlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from trainrelay.errors import DataError
from trainrelay.model_zoo._readers import spelling, splits
from trainrelay.model_zoo._readers.files import CHUNK, HALF_CHARACTER, open_text
from trainrelay.model_zoo._readers.tables.base import MayBeUnquoted, TableFile, TableRow
from trainrelay.model_zoo._readers.tables.csv_rows import csv_rows
from trainrelay.model_zoo._readers.tables.json_rows import json_rows
from trainrelay.tables.base import Line

READERS = {".csv": csv_rows, ".tsv": csv_rows}
READERS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows)

_FLOAT = re.compile(r"-?\d{1,15}(\.\d+|(\.\d+)?[eE][-+]\d\d?)")
_WITH_DOUBLED_QUOTES = re.compile(r'"[^"]*+(?:""[^"]*+)++"')


class Table:
    """`fraction` is the share that validates. Without `keep`, texts are only counted and hashed."""

    def __init__(
        self, source: TableFile, rows: Iterable[TableRow], fraction: float | None, keep: bool
    ) -> None:
        self.source = source
        self.first_lines: dict[str, Line] = {}
        self.counts: Counter[str] = Counter()
        # A Python object a row would cost several times the file, in every loader worker.
        self._texts, self._ends, self._labels = bytearray(), array("Q", [0]), array("I")
        self._keys, self._held = array("Q"), bytearray()
        self._numbers: dict[str, int] = {}
        self.digest = splits.digest_each(self._add(row, fraction, keep) for row in rows)
        self._names = list(self._numbers)

    def _add(self, row: TableRow, fraction: float | None, keep: bool) -> tuple[str, str]:
        line, text, label, _ = self.last_row = row
        self.first_lines.setdefault(label, line)
        self.counts[label] += 1
        self._keys.append(xxhash.xxh3_64_intdigest(spelling.text_key(text).encode()))
        if fraction is not None:
            self._held.append(splits.held_out(text, fraction))
        if keep:
            self._texts += text.encode()
            self._ends.append(len(self._texts))
            self._labels.append(self._numbers.setdefault(label, len(self._numbers)))
        return text, label

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, row: int) -> tuple[str, str]:
        text = self._texts[self._ends[row] : self._ends[row + 1]].decode()
        return text, self._names[self._labels[row]]

    def held_out(self, group_copies: bool = True) -> NDArray[np.bool_]:
        """Which rows validate. With `group_copies`, a copy of a text goes where the first went."""
        own = np.frombuffer(self._held, np.bool_)
        if not group_copies:
            return own
        keys = np.frombuffer(self._keys, np.uint64)
        order = keys.argsort(kind="stable")
        in_order = keys[order]
        held = np.empty_like(own)
        held[order] = own[order][np.searchsorted(in_order, in_order)]
        return held

    def rows_also_in(self, other: "Table") -> NDArray[np.intp]:
        mine, theirs = (np.frombuffer(table._keys, np.uint64) for table in (self, other))
        return np.flatnonzero(np.isin(mine, theirs))


def scan_table(source: TableFile, fraction: float | None) -> Table:
    """Reads all of a table, and settles whether its quotes enclose cells.

    Spreadsheets and pandas quote the cells of a TSV file, but most other writers never do.
    """
    try:
        return Table(source, read_rows(source), fraction, keep=False)
    except MayBeUnquoted as doubt:
        if source.quotes is None:
            plain = source._replace(quotes=False)
            with suppress(DataError):
                return Table(plain, _never_quoted(read_rows(plain)), fraction, keep=False)
        raise DataError(*doubt.args) from None


def _never_quoted(rows: Iterator[TableRow]) -> Iterator[TableRow]:
    for row in rows:
        if _WITH_DOUBLED_QUOTES.fullmatch(row.text):
            raise DataError(f"line {row.line} was written by a program that quotes cells")
        yield row


def read_rows(source: TableFile, limit: int | None = None) -> Iterator[TableRow]:
    """Gives each text and label as a string.

    What follows the first `limit` rows may be anything, such as a row that is half written.
    """
    rows = READERS.get(source.path.suffix.lower(), csv_rows)
    with open_text(source.path, "strict" if limit is None else "replace") as file:
        if not any(map(str.strip, iter(functools.partial(file.read, CHUNK), ""))):
            raise DataError(f"{source.path} is empty")
        file.seek(0)
        line = None
        for line, text, label, is_open in itertools.islice(rows(source, file), limit):
            text, label = _cell(source, line, 0, text), _cell(source, line, 1, label)
            # A column of integers comes back from pandas as 1.0, and from NumPy as 1.0e+00.
            if _FLOAT.fullmatch(label) and float(label).is_integer():
                label = str(int(float(label)))
            yield TableRow(line, text, label, is_open)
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
        return spelling.to_nfc(cell) if isinstance(value, str) else json.dumps(value)
    raise source.error(line, f"{source.columns[column]!r} {fault}")
