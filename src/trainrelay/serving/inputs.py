"""The rows of what `predict` was given: tables, files and folders."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from trainrelay.artifact.processor_runtime import FieldSpec, RowError
from trainrelay.disk.listing import walk
from trainrelay.errors import DataError, UsageError, suggestion
from trainrelay.serving.predictor import VersionPredictor
from trainrelay.serving.tensors import describe_inputs
from trainrelay.tables.base import InputRow, TableReader
from trainrelay.tables.read import JSON, PARQUET, TABLE_SUFFIXES, open_table

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 28
_MADE_BY_WINDOWS = ("thumbs.db", "desktop.ini")


class Sample(NamedTuple):
    where: str
    row: dict[str, Any] | RowError
    kept: dict[str, Any]
    """What goes into the output beside the prediction."""


class Source(NamedTuple):
    path: str
    """Not a `Path`, which takes several times the memory, for each file of a large folder."""
    is_table: bool


class SampleReader:
    """Checks every table's header first, so that the last one does not end hours of work."""

    def __init__(
        self, paths: Sequence[Path], predictor: VersionPredictor, keep: Sequence[str]
    ) -> None:
        self._predictor, self._keep = predictor, keep
        self._expected = [*predictor.fields, *keep]
        self._sources = [each for path in paths for each in self._find(path)]
        self._done = 0
        self._table: TableReader | None = None
        tables = [Path(path) for path, is_table in self._sources if is_table]
        if not tables and (absent := set(keep) - {"file"}):
            raise UsageError(f"--keep {min(absent)}: only a table has columns to keep")
        for path in tables:
            if path.is_file():  # a pipe can be read only once
                with open_table(path, self._expected) as table:
                    self._check_header(path, table.columns)

    def holds(self, file: Path) -> bool:
        """Whether `file` is one of the inputs, under any name."""
        paths = (Path(source.path) for source in self._sources)
        return file.exists() and any(path.exists() and path.samefile(file) for path in paths)

    @property
    def share_read(self) -> float:
        return (self._done + (self._table.share_read() if self._table else 0)) / len(self._sources)

    def __iter__(self) -> Iterator[Sample]:
        for path, is_table in self._sources:
            if is_table:
                yield from self._table_samples(Path(path))
            else:
                yield Sample(path, self._file_row(Path(path)), {"file": path})
            self._done += 1

    def _find(self, path: Path) -> Iterator[Source]:
        """A folder's tables are the input, unless the model takes files. Then they are labels."""
        takes_files = self._predictor.bytes_field is not None
        if not path.is_dir():
            yield Source(str(path), _is_table(path) or not takes_files)
            return
        files = (each for each in walk(path) if each.name.lower() not in _MADE_BY_WINDOWS)
        found = [Source(str(f), not takes_files) for f in files if _is_table(f) != takes_files]
        if not found:
            wanted = "files but tables" if takes_files else f"tables, and {self._takes()}"
            raise DataError(f"the folder {path} holds no {wanted}")
        yield from found

    def _file_row(self, path: Path) -> dict[str, Any] | RowError:
        field = self._predictor.bytes_field
        assert field is not None
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                return RowError(
                    "file", field, f"the limit for a file is {MAX_FILE_BYTES >> 20} MiB"
                )
            if not path.is_file():
                return RowError("file", field, "this is not a regular file")
            return {field: path.read_bytes()}
        except OSError as error:
            return RowError("file", field, f"cannot read it: {error.strerror}")

    def _table_samples(self, path: Path) -> Iterator[Sample]:
        fields, is_text = self._predictor.fields, path.suffix.lower() not in JSON + PARQUET
        seen: set[str] = set()
        line = None
        with open_table(path, self._expected) as table:
            self._check_header(path, table.columns)
            self._warn_of_absent(path, table.columns)
            self._table = table
            for line, cells, problem in decode_json_cells(table.rows, fields if is_text else {}):
                if table.columns is None and len(seen) < 10_000:
                    seen.update(cells)
                kept = {name: cells.get(name) for name in self._keep}
                row = RowError("row", None, problem) if problem else cells
                yield Sample(f"{path}:{line}", row, kept)
            self._table = None
        if line is None:
            log.warning("%s has no rows", path)
        self._warn_of_absent(path, sorted(seen))

    def _check_header(self, path: Path, columns: list[str] | None) -> None:
        if columns is None:
            return
        fields = self._predictor.fields
        if fields.keys().isdisjoint(columns):
            found = ", ".join(name[:40] for name in columns[:20])
            raise DataError(f"{path} has the columns {found}, but {self._takes()}")
        for name in self._expected:
            if name not in columns and (name in self._keep or not fields[name].optional):
                error = UsageError if name in self._keep else DataError
                raise error(f"{path} has no column {name}{self._hint(name, columns)}")

    def _warn_of_absent(self, path: Path, columns: list[str] | None) -> None:
        for name in self._expected:
            if columns and name not in columns:
                hint = self._hint(name, columns)
                # A generator's fields are options, which most tables leave out.
                is_option = self._predictor.generates and name not in self._keep
                if is_option and not get_close_matches(name, set(columns) - set(self._expected)):
                    continue
                log.warning("%s has no column %s, so it is empty in every row%s", path, name, hint)

    def _hint(self, name: str, columns: list[str]) -> str:
        return suggestion(name, [each for each in columns if each not in self._expected])

    def _takes(self) -> str:
        predictor = self._predictor
        if not predictor.takes_tensors:
            return f"version {predictor.version} takes {', '.join(predictor.fields)}"
        return (
            f"version {predictor.version} has no processor, so it takes only tensors: "
            f"{describe_inputs(predictor.signature)}. Give each a column of that name, with a "
            "list of numbers in each row. To take raw rows, add a processor to the recipe"
        )


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def decode_json_cells(
    rows: Iterator[InputRow], fields: Mapping[str, FieldSpec]
) -> Iterator[InputRow]:
    """In CSV, the value of a `json` field is written as JSON. Other text stays as it is."""
    names = [name for name, field in fields.items() if field.type == "json"]
    for row in rows:
        for name in names:
            with suppress(KeyError, ValueError, RecursionError):
                row.cells[name] = json.loads(row.cells[name])
        yield row
