"""What one pass over a table finds, held in little more memory than the file's size."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from trainrelay.errors import DataError
from trainrelay.model_zoo._readers import spelling, splits
from trainrelay.model_zoo._readers.tables.csv_rows import MayBeUnquoted
from trainrelay.model_zoo._readers.tables.file import Line, TableFile, TableRow
from trainrelay.model_zoo._readers.tables.rows import read_rows

_WITH_DOUBLED_QUOTES = re.compile(r'"[^"]*+(?:""[^"]*+)++"')


class Table:
    """`fraction` is the share that validates. Without `keep`, texts are only counted and hashed."""

    def __init__(
        self,
        source: TableFile,
        rows: Iterable[TableRow],
        fraction: float | None,
        keep: bool = False,
    ) -> None:
        self.source = source
        self.first_lines: dict[str, Line] = {}
        self.counts: Counter[str] = Counter()
        # A Python object a row would cost several times the file, in every loader worker.
        self._texts, self._ends, self._labels = bytearray(), array("Q", [0]), array("I")
        self._keys, self._held = array("Q"), bytearray()
        numbers: dict[str, int] = {}
        digest = splits.ListDigest()
        for row in rows:
            line, text, label, _ = row
            self.first_lines.setdefault(label, line)
            self.counts[label] += 1
            digest.add((text, label))
            self._keys.append(xxhash.xxh3_64_intdigest(spelling.text_key(text).encode()))
            if fraction is not None:
                self._held.append(splits.held_out(text, fraction))
            if keep:
                self._texts += text.encode()
                self._ends.append(len(self._texts))
                self._labels.append(numbers.setdefault(label, len(numbers)))
        self.last_row = row
        self.digest = digest.finish()
        self._names = list(numbers)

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
        return Table(source, read_rows(source), fraction)
    except MayBeUnquoted as doubt:
        try:
            if source.quotes is None:
                plain = source._replace(quotes=False)
                return Table(plain, _never_quoted(read_rows(plain)), fraction)
        except DataError:
            pass
        raise DataError(*doubt.args) from None


def _never_quoted(rows: Iterator[TableRow]) -> Iterator[TableRow]:
    for row in rows:
        if _WITH_DOUBLED_QUOTES.fullmatch(row.text):
            raise DataError(f"line {row.line} was written by a program that quotes cells")
        yield row
