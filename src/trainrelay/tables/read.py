"""Opens a table by its suffix. Training and `predict` both read through here."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trainrelay.errors import DataError
from trainrelay.tables.base import TableReader
from trainrelay.tables.csv_file import read_csv
from trainrelay.tables.json_file import read_json

CSV, JSON, PARQUET = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
TABLE_SUFFIXES = CSV + JSON + PARQUET


@contextmanager
def open_table(path: Path, expected: Sequence[str] = ()) -> Iterator[TableReader]:
    """A file with an unknown suffix is taken for CSV.

    `expected` names columns that the caller looks for. They show where the header is, and are
    found in any case. It is for the caller to complain if one is absent.
    """
    try:
        file = path.open("rb")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    with file:
        if path.suffix.lower() in PARQUET:
            from trainrelay.tables.parquet_file import read_parquet

            yield read_parquet(path, file, expected)
            return
        size = os.fstat(file.fileno()).st_size if file.seekable() else 0
        text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
        is_json = path.suffix.lower() in JSON
        columns, rows = (
            (None, read_json(text, expected)) if is_json else read_csv(path, text, expected)
        )
        yield TableReader(columns, rows, lambda: file.tell() / size if size else 0)
