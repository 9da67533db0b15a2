"""The rows of JSON Lines, or of a JSON array of records."""

from collections.abc import Iterator
from typing import TextIO

from trainrelay.model_zoo._readers.tables.base import TableFile, TableRow
from trainrelay.tables.json_file import json_records


def json_rows(source: TableFile, file: TextIO) -> Iterator[TableRow]:
    names: list[str] | None = None
    for line, record, problem in json_records(file):
        if problem:
            raise source.error(line, problem)
        if list(record) != names:
            names = list(record)
            text, label = (names[at] for at in source.positions(line, names))
        yield TableRow(line, record[text], record[label])
