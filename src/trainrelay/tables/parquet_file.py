"""Reads and writes Parquet, a batch at a time. Importing pyarrow takes a while."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from trainrelay.errors import DataError
from trainrelay.tables.base import InputRow, TableReader, column_names, repeated_column
from trainrelay.tables.values import as_text

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20
_GROUP_BYTES = 8 << 20


def read_parquet(path: Path, file: BinaryIO, expected: Sequence[str]) -> TableReader:
    with _understood(path):
        # Without a buffer, a whole row group is read at once, and that is often the whole file.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    # pandas stores an index that has no name under such a one.
    written = [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]
    names, count = column_names(written, expected), 0
    if problem := repeated_column(names):
        raise DataError(f"{path}: {problem}")

    def rows() -> Iterator[InputRow]:
        nonlocal count
        with _understood(path):
            for batch in parquet.iter_batches(_BATCH_ROWS, use_threads=False):
                for cells in zip(*(_values(batch.column(name)) for name in written), strict=True):
                    count += 1
                    yield InputRow(f"row {count}", dict(zip(names, cells, strict=True)))

    return TableReader(names, rows(), lambda: count / max(1, parquet.metadata.num_rows))


def _values(column: Any) -> list[Any]:
    """Dates and decimals become the text that a CSV file would hold."""
    values: list[Any] = column.to_pylist()
    if pyarrow.types.is_temporal(column.type) or pyarrow.types.is_decimal(column.type):
        return [value if value is None else str(value) for value in values]
    return values


@contextmanager
def _understood(path: Path) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from None


def write_parquet(
    file: Path, columns: list[str], batches: Callable[[], Iterator[list[dict[str, Any]]]]
) -> None:
    """A column's type is the one that holds all of its values, or else text."""
    types: dict[str, Any] = dict.fromkeys(columns, pyarrow.null())
    for batch in batches():
        for name, known in types.items():
            types[name] = known and _wider_type(known, [row.get(name) for row in batch])
    schema = pyarrow.schema({name: kind or pyarrow.string() for name, kind in types.items()})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        group: list[Any] = []
        for batch in batches():
            cells = {name: [row.get(name) for row in batch] for name in columns}
            for name in [name for name in columns if types[name] is None]:
                cells[name] = [value if value is None else as_text(value) for value in cells[name]]
            group.append(pyarrow.table(cells, schema))
            if sum(table.nbytes for table in group) > _GROUP_BYTES:
                writer.write_table(pyarrow.concat_tables(group))
                group.clear()
        if group:
            writer.write_table(pyarrow.concat_tables(group))


def _wider_type(known: Any, values: list[Any]) -> Any:
    try:
        schemas = [pyarrow.schema({"cell": kind}) for kind in (known, pyarrow.array(values).type)]
        kind = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None
    return None if "struct<>" in str(kind) else kind  # Parquet has no empty object
