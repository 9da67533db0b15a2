"""What the CSV reader and the JSON reader share: a file, a row and their errors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainrelay.errors import DataError, suggestion
from trainrelay.tables.base import Line, column_keys


class MayBeUnquoted(DataError):
    """A fault that a file would not have if its quotes were only text, as in many TSV files."""


class TableRow(NamedTuple):
    line: Line
    text: Any
    label: Any
    is_open: bool = False
    """Whether the file ends here with no line break, so that the row may be half written."""


class TableFile(NamedTuple):
    path: Path
    columns: Sequence[str]
    """The names of the text and the label, in any case."""
    quotes: bool | None = True
    """Whether quotes enclose cells. With None they do, but must not seem to join rows."""
    joined: bool = True
    """Whether to look for the other headers and byte order marks of files joined end to end."""

    def error(self, line: Line, fault: str, may_be_unquoted: bool = False) -> DataError:
        return (MayBeUnquoted if may_be_unquoted else DataError)(f"{self.path}:{line}: {fault}")

    def positions(self, line: Line, names: Sequence[str]) -> list[int]:
        """Where the text and the label are among `names`."""
        known = column_keys(names)
        for column, wanted in zip(self.columns, column_keys(self.columns), strict=True):
            if known.count(wanted) > 1:
                raise self.error(line, f"there are two columns named {column!r}")
            if wanted not in known:
                hint = suggestion(column, [name[:40] for name in names])
                where = "data.prepare's `text` and `label` name the columns"
                raise self.error(line, f"there is no column {column!r} ({where}){hint}")
        return [known.index(wanted) for wanted in column_keys(self.columns)]
