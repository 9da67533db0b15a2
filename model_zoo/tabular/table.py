"""A table in memory, column by column, and which of its rows validate."""

import itertools
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from trainrelay.artifact.processor_runtime import (
    DECIMAL,
    MISSING_NUMBERS,
    RowError,
    parse_fields,
    read_row,
)
from trainrelay.errors import DataError
from trainrelay.model_zoo._readers.files import check_size, reading
from trainrelay.model_zoo.processors.tabular import category_key
from trainrelay.tables.base import InputRow, Line
from trainrelay.tables.read import open_table

MAX_GIGABYTES, MAX_COLUMNS = 4, 10_000

_CHUNK_ROWS = 10_000
_DECIMAL = f"^{DECIMAL.pattern}$"  # what a version takes for a number
_AS_TEXT = parse_fields({"cell": "string?"})
_COPIES_TOGETHER = 4
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Column:
    """`cells` are texts, whatever the file's format. A missing one is null."""

    def __init__(self, name: str, cells: Any) -> None:
        self.name, self.cells = name, cells

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """NaN where a cell is not a finite number."""
        decimals = pc.if_else(pc.match_substring_regex(self.cells, _DECIMAL), self.cells, None)
        numbers = pc.cast(decimals, pyarrow.float64()).to_numpy(zero_copy_only=False)
        return np.where(np.isfinite(numbers), numbers, np.nan)

    @cached_property
    def is_blank(self) -> NDArray[np.bool_]:
        """Where a cell is empty, or is a word for a missing number, such as NA."""
        lower = pc.utf8_lower(self.cells).fill_null("")
        blank = pc.is_in(lower, pyarrow.array(["", *MISSING_NUMBERS]))
        return np.asarray(blank, np.bool_)

    @cached_property
    def is_word(self) -> NDArray[np.bool_]:
        return np.isnan(self.numbers) & ~self.is_blank

    def distinct(self, where: NDArray[np.bool_] | None = None) -> tuple[list[str], NDArray[Any]]:
        """The different texts, and each row's index among them. An empty cell is ""."""
        cells = self.cells if where is None else self.cells.filter(where)
        encoded = cells.fill_null("").dictionary_encode()
        return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)

    def matching(self, pattern: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(self.cells, pattern).fill_null(False), np.bool_)

    def hashes(self) -> NDArray[np.uint64]:
        """Equal for equal values, however they were written. A missing value gives 0."""
        seed, is_word = xxhash.xxh3_64_intdigest(self.name.casefold().encode()), self.is_word
        hashes = (self.numbers + 0.0).view(np.uint64)  # the sum turns -0.0 into 0.0
        words, indices = self.distinct(is_word)
        keys = [xxhash.xxh3_64_intdigest(category_key(word).encode()) for word in words]
        hashes[is_word] = np.array(keys, np.uint64)[indices]
        return np.where(self.is_blank, np.uint64(0), _mix(hashes ^ np.uint64(seed)))

    def __getitem__(self, row: int) -> str | None:
        cell: str | None = self.cells[row].as_py()
        return cell


class ColumnTable:
    """The first `limit` rows of a file. What follows them may be anything."""

    def __init__(
        self, path: Path, expected: Sequence[str], ignore: Sequence[str], limit: int | None = None
    ) -> None:
        check_size(path, MAX_GIGABYTES, "a table")
        self.path, self._ignore = path, ignore
        self._lines: list[Line] = []
        self._chunks: dict[str, list[Any]] = {}
        with open_table(path, [*expected, *ignore]) as table:
            rows = itertools.islice(table.rows, limit)
            while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
                self._add(chunk)
        if not self._lines:
            raise DataError(f"{path} has no rows")
        self.columns = {
            name: Column(name, pyarrow.concat_arrays(self._chunks.pop(name)))
            for name in list(self._chunks)
        }

    def _add(self, rows: list[InputRow]) -> None:
        for line, _, problem in rows:
            if problem:
                raise DataError(f"{self.path}:{line}: {problem}")
        names = dict.fromkeys(itertools.chain(self._chunks, *(row.cells for row in rows)))
        if len(names) > MAX_COLUMNS:
            raise DataError(f"{self.path} has more than the limit of {MAX_COLUMNS:,} columns")
        for name in names:
            earlier = [pyarrow.nulls(len(self), pyarrow.large_string())]
            texts = [self._text(row, name) for row in rows]
            try:
                cells = pyarrow.array(texts, pyarrow.large_string())
            except UnicodeError as error:
                raise DataError(f"{self.path}: {name!r} holds half a character: {error}") from None
            self._chunks.setdefault(name, earlier).append(cells)
        self._lines += (row.line for row in rows)

    def _text(self, row: InputRow, name: str) -> str | None:
        """As the version will read the cell."""
        if not isinstance(cell := row.cells.get(name), str):
            try:
                cell = read_row({"cell": cell}, _AS_TEXT)["cell"]
            except RowError:
                if name in self._ignore:
                    return None
                raise DataError(
                    f"{self.path}:{row.line}: {name!r} should be one finite number or one text, "
                    f"not {cell!r:.60}; correct it, or list the column in data.prepare's `ignore`"
                ) from None
        return (cell and cell.strip()) or None

    def __len__(self) -> int:
        return len(self._lines)

    def error(self, row: int, fault: str) -> DataError:
        return DataError(f"{self.path}:{self._lines[row]}: {fault}")

    def ends_in(self, text: str) -> bool:
        """Whether nothing follows `text` in the file, not even a line break."""
        with reading(self.path), self.path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - len(text.encode())))
            return file.read() == text.encode()

    def digest(self) -> str:
        """Of every cell. The order of the columns does not count."""
        digest = xxhash.xxh3_128()
        for name in sorted(self.columns):
            texts = self.columns[name].cells.fill_null("")
            _, ends, content = texts.buffers()
            lengths = np.frombuffer(ends, np.int64, len(texts) + 1)
            for part in (name.encode(), lengths.tobytes(), content[: lengths[-1]]):
                digest.update(part)
        return digest.hexdigest()

    def held_out(
        self, by: Sequence[str], fraction: float, grouped: bool, id_column: str | None
    ) -> NDArray[np.bool_]:
        """Chosen by a hash of the columns `by`, so a row keeps its side as the table grows.

        A few copies of a row stay together, since they are likely one sample. Many are different
        samples that happen to agree, and both sides get their share, unless they are `grouped`.
        A row with an id goes by that, so it also keeps its side when its cells or columns change.
        """
        keys = np.zeros(len(self), np.uint64)
        for name in by:
            keys += self.columns[name].hashes()
        if not grouped:
            order = keys.argsort(kind="stable")
            first = np.searchsorted(keys[order], keys[order])
            copies = np.arange(len(keys)) - first
            keys[order] += (copies // _COPIES_TOGETHER).astype(np.uint64) * _GOLDEN
            if id_column:
                originals = np.where(copies < _COPIES_TOGETHER, order[first], order)
                ids = self.columns[id_column].hashes()[originals]
                keys[order] = np.where(ids != 0, ids, keys[order])
        return keys < fraction * 2.0**64


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64, which spreads near numbers over the whole range."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits
