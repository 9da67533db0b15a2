"""What the readers share: a row, the names of columns, and reading text."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_ROW_LENGTH = 20_000_000
TOO_LONG = (
    f"this row is too long; the limit is {MAX_ROW_LENGTH:,} characters. Shorten it, or delete it"
)
NOT_UTF8 = "this is not UTF-8 text; save the file as UTF-8"

# Files are decoded with "surrogateescape", so that a bad byte spoils only its own row.
_BAD_BYTE = re.compile("[\udc80-\udcff]")

Line = int | str
"""A line's number. Where a file has no lines to speak of, it also says which record is meant."""


class InputRow(NamedTuple):
    line: Line
    cells: dict[str, Any]
    problem: str | None = None
    """Why the row cannot be read. It then has no cells."""


@dataclass
class TableReader:
    columns: list[str] | None
    """None for JSON, where each row names its own."""
    rows: Iterator[InputRow]
    share_read: Callable[[], float]


def has_bad_bytes(text: str) -> bool:
    return not text.isascii() and bool(_BAD_BYTE.search(text))


def column_keys(names: Sequence[str]) -> list[str]:
    """Names that differ only in case, outer spaces or Unicode form have the same key."""
    return [_tidy(name).casefold() for name in names]


def column_names(written: Sequence[str], expected: Sequence[str]) -> list[str]:
    """`written`, with each name that stands for one of `expected` spelt as it is there."""
    names = [name if name in expected else _tidy(name) for name in written]
    absent = [name for name in expected if name not in names]
    spellings = dict(zip(column_keys(absent), absent, strict=True))
    return [
        name if name in expected else spellings.get(key, name)
        for name, key in zip(names, column_keys(names), strict=True)
    ]


def repeated_column(names: Sequence[str]) -> str | None:
    """The problem, if two columns have one name."""
    seen = set()
    for name in filter(None, names):
        if name in seen:
            return f"there are two columns named {name!r}; rename one"
        seen.add(name)
    return None


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()
