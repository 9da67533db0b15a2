"""A table of queries and their positives, split so that no text is on both sides."""

import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch.utils.data import Dataset

from trainrelay.errors import DataError, suggestion
from trainrelay.model_zoo._readers import spelling, splits
from trainrelay.model_zoo._readers.files import as_path, reading
from trainrelay.model_zoo.embedding.retrieval import pair_keys
from trainrelay.model_zoo.tabular.table import ColumnTable
from trainrelay.tables.base import InputRow
from trainrelay.tables.read import TABLE_SUFFIXES

log = logging.getLogger(__name__)

_MOST_KNOWN_PAIRS = 32
_FEW_POSITIVES = 20
_TRAIN, _VAL, _NEITHER = range(3)


def prepare(
    path: str | Path, query: str = "query", positive: str = "positive", val_fraction: float = 0.1
) -> dict[str, Any]:
    """Pin the rows that `path` has now. It is a file, or a folder with a train and a val file."""
    path, columns = as_path(path), [query, positive]
    files = splits.find_tables(path, TABLE_SUFFIXES)
    fraction = None if files[1:] else val_fraction
    tables = [_PairTable(file, columns) for file in files]
    train, val = tables[0].rows_of(fraction, False), tables[-1].rows_of(fraction, True)
    left_out = sum(map(len, tables)) - len(train) - len(val)
    if fraction is not None:
        splits.check_split(files[0], len(train) + len(val), len(val), fraction)
    elif len(shared := np.flatnonzero(np.isin(tables[1].keys, tables[0].keys).any(1))):
        splits.warn_of_overlap(path, len(shared), f"row {shared[0] + 1} of {files[1].name}")
    _check_positives(files[-1], len(np.unique(tables[-1].keys[val, 1])))
    note = f", and {left_out} left out that have a text on each side" if left_out else ""
    log.info("%s: %d pairs to train and %d to validate%s", path, len(train), len(val), note)

    def pin(table: _PairTable, held_out: bool) -> dict[str, Any]:
        return {
            "file": table.path.name if path.is_dir() else "",
            "columns": columns,
            "rows": len(table),
            "digest": table.digest(),
            "val_fraction": fraction,
            "held_out": held_out,
        }

    pins = {"train": pin(tables[0], held_out=False), "val": pin(tables[-1], held_out=True)}
    return {"digest": splits.digest([each["digest"] for each in pins.values()]), **pins}


class _PinnedPairs(Dataset[dict[str, Any]]):
    def __init__(self, path: str | Path, samples: Mapping[str, Any]) -> None:
        file, self._pin = as_path(path) / samples["file"], dict(samples)
        with reading(file):
            status = file.stat()
        pin = json.dumps({**samples, "held_out": None}, sort_keys=True)
        self._table = _load(file, pin, (status.st_ino, status.st_size, status.st_ctime_ns))
        self._rows = self._table.rows_of(samples["val_fraction"], samples["held_out"])

    def fingerprint(self) -> str:
        return splits.digest({**self._pin, "file": None})

    def _keys(self, row: int) -> dict[str, int]:
        query, positive = self._table.keys[row].tolist()
        return {"query_key": query, "positive_key": positive}


class Pairs(_PinnedPairs):
    """For training. `known_pairs` names the positives that the table gives the sample's query."""

    def __init__(self, path: str | Path, samples: Mapping[str, Any]) -> None:
        super().__init__(path, samples)
        self._queries, positives = np.unique(self._table.keys[self._rows], axis=0).T.copy()
        self._pairs = pair_keys(self._queries, positives)
        most = np.unique(self._queries, return_counts=True)[1].max()
        self._width = min(_MOST_KNOWN_PAIRS, int(most))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = int(self._rows[index])
        keys = self._keys(row)
        start, end = (self._queries.searchsorted(keys["query_key"], s) for s in ("left", "right"))
        texts = {"query": self._table.text(row, 0), "positive": self._table.text(row, 1)}
        return texts | keys | {"known_pairs": np.resize(self._pairs[start:end], self._width)}


class PairTexts(_PinnedPairs):
    """For validation. A sample is one text, as a version takes it: a query, then its positive."""

    def __len__(self) -> int:
        return 2 * len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row, side = int(self._rows[index // 2]), index % 2
        text = {"text": self._table.text(row, side), "input_type": ("query", "document")[side]}
        return text | self._keys(row)

    def raw(self, index: int) -> dict[str, Any]:
        """With the table's other columns. Pairs that share a text have the same `pair_group`."""
        row, sample, table = int(self._rows[index // 2]), self[index], self._table
        others = {
            name: each[row] for name, each in table.columns.items() if name not in table.names
        }
        group = int(table.split(self._pin["val_fraction"]).groups[row])
        return others | {key: sample[key] for key in ("text", "input_type")} | {"pair_group": group}


class _Split(NamedTuple):
    sides: NDArray[np.int8]
    groups: NDArray[np.int64]
    """For each row, the first of the rows that it is linked to by their texts."""


class _PairTable(ColumnTable):
    def __init__(self, path: Path, names: list[str], limit: int | None = None) -> None:
        self.names = names
        self._splits: dict[float | None, _Split] = {}
        super().__init__(path, names, (), limit)
        for name in names:
            if name not in self.columns:
                hint = suggestion(name, [each[:40] for each in self.columns])
                where = "data.prepare's `query` and `positive` name the columns"
                raise DataError(f"{path} has no column {name!r} ({where}){hint}")
        self.keys = np.empty((len(self), 2), np.int64)
        """Of each row's query and positive. Texts that differ only in spelling have one key."""
        for side, name in enumerate(names):
            texts, indices = self.columns[name].distinct()
            if "" in texts:
                row = int((indices == texts.index("")).argmax())
                raise self.error(row, f"{name!r} is empty; fill it in, or delete the row")
            keys = [xxhash.xxh3_64_intdigest(spelling.text_key(t).encode()) >> 1 for t in texts]
            self.keys[:, side] = np.array(keys, np.int64)[indices]

    def _text(self, row: InputRow, name: str) -> str | None:
        """Other columns serve only to slice a promotion by, so they may hold anything."""
        if not isinstance(cell := row.cells.get(name), list | dict | bytes):
            return super()._text(row, name)
        if name in self.names:
            problem = f"{name!r} should be one text, not {cell!r:.60}; give each a row of its own"
            raise DataError(f"{self.path}:{row.line}: {problem}")
        return None

    def text(self, row: int, side: int) -> str:
        return self.columns[self.names[side]][row] or ""

    def rows_of(self, fraction: float | None, held_out: bool) -> NDArray[np.intp]:
        if fraction is None:
            return np.arange(len(self))
        return np.flatnonzero(self.split(fraction).sides == (_VAL if held_out else _TRAIN))

    def split(self, fraction: float | None) -> _Split:
        if fraction not in self._splits:
            self._splits[fraction] = _split(self.keys, fraction or 0)
        return self._splits[fraction]


def _split(keys: NDArray[np.int64], fraction: float) -> _Split:
    """A pair of new texts goes by a hash of its positive, and any other follows its known text.

    So added rows move no text to the other side, where an earlier model would have an advantage.
    A pair that has a known text on each side is left out.
    """
    distinct, numbers = np.unique(keys, return_inverse=True)
    is_held = (keys[:, 1] < fraction * 2.0**63).tolist()
    first_rows = [-1] * len(distinct)
    sides, groups = np.empty(len(keys), np.int8), np.empty(len(keys), np.int64)
    pairs: Any = numbers.reshape(keys.shape).tolist()
    for row, texts in enumerate(pairs):
        known = [first_rows[text] for text in texts if first_rows[text] >= 0]
        groups[row] = group = min(known, default=row)
        if known and is_held[known[0]] != is_held[known[-1]]:
            sides[row] = _NEITHER
            continue
        sides[row] = _VAL if is_held[group] else _TRAIN
        for text in texts:
            first_rows[text] = group
    return _Split(sides, groups)


@functools.lru_cache(maxsize=1)
def _load(file: Path, pin: str, stamp: object) -> _PairTable:
    """The two splits of a file share one table. `stamp` changes when the file does."""
    samples = json.loads(pin)
    table = _PairTable(file, samples["columns"], samples["rows"])
    if table.digest() != samples["digest"]:
        raise DataError(
            f"the first {samples['rows']} rows of {file} have changed since the run began; "
            "put them back, or start a new run. Rows may be added at the end"
        )
    return table


def _check_positives(file: Path, count: int) -> None:
    advice = "add rows, raise val_fraction, or give a folder with a train and a val file"
    if count < 2:
        raise DataError(
            f"{file}: validation has one positive, so there is nothing to rank; {advice}"
        )
    if count < _FEW_POSITIVES:
        log.warning(
            "%s: validation ranks only %d positives, which is easy; %s", file, count, advice
        )
