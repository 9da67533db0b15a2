"""Writes rows as a table, which appears whole or not at all."""

import csv
import itertools
import math
import os
import pickle
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import TrainrelayError, UsageError
from trainrelay.tables.read import JSON, PARQUET, TABLE_SUFFIXES
from trainrelay.tables.values import as_json_text, as_text

Rows = Iterable[dict[str, Any]]
Batches = Callable[[], Iterator[list[dict[str, Any]]]]

_BATCH_ROWS = 256
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise UsageError(f"cannot write {path}: end its name with {', '.join(TABLE_SUFFIXES)}")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it exists, and is not a file")


def write_table(path: Path, rows: Rows, last: str | None = None) -> None:
    """The format follows the suffix. Rows may differ in their keys; the column `last` goes last."""
    check_writable(path)
    suffix, target = path.suffix.lower(), path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder("table", target.parent) as scratch:
            partial = scratch / "partial"
            if suffix in JSON:
                _write_json(partial, rows, as_array=suffix == ".json")
            elif suffix in PARQUET:
                from trainrelay.tables.parquet_file import write_parquet

                write_parquet(partial, *_spool(scratch / "spool", rows, last))
            else:
                delimiter = "\t" if suffix == ".tsv" else ","
                _write_csv(partial, delimiter, *_spool(scratch / "spool", rows, last))
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
    except OSError as error:
        raise TrainrelayError(f"cannot write {path}: {error.strerror or error}") from None


def _write_json(file: Path, rows: Rows, as_array: bool) -> None:
    with file.open("w", encoding="utf-8") as out:
        if as_array:
            out.write("[")
            out.writelines(f"{',' * (at > 0)}\n{as_json_text(row)}" for at, row in enumerate(rows))
            out.write("\n]\n")
        else:
            out.writelines(f"{as_json_text(row)}\n" for row in rows)


def _spool(file: Path, rows: Rows, last: str | None) -> tuple[list[str], Batches]:
    """The columns are known only after the last row, so the rows wait on disk."""
    columns: dict[str, Any] = {}
    count, remaining = 0, iter(rows)
    with file.open("wb") as out:
        while batch := list(itertools.islice(remaining, _BATCH_ROWS)):
            for row in batch:
                columns.update(row)
            pickle.dump(batch, out)
            count += 1

    def batches() -> Iterator[list[dict[str, Any]]]:
        with file.open("rb") as spooled:
            yield from (pickle.load(spooled) for _ in range(count))

    return sorted(columns, key=lambda name: name == last), batches


def _write_csv(file: Path, delimiter: str, columns: list[str], batches: Batches) -> None:
    with file.open("w", encoding="utf-8", newline="") as out:
        writer = csv.writer(out, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        if columns:
            writer.writerow(map(_cell, columns))
        for batch in batches():
            writer.writerows([_cell(row.get(name)) for name in columns] for row in batch)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text such as =A1 as a formula, but not after an apostrophe."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or type(value) is int:
        return value
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
