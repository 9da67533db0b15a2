"""Labelled texts in CSV or JSON."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from trainrelay.errors import DataError, suggestion
from trainrelay.model_zoo._readers import spelling, splits
from trainrelay.model_zoo._readers.files import as_path, check_size, reading
from trainrelay.model_zoo._readers.tables.base import TableFile, TableRow
from trainrelay.model_zoo._readers.tables.table import READERS, Table, read_rows, scan_table

_MAX_GIGABYTES = 4
_MAX_LABEL_CHARACTERS = 1000
# Pins of version 1 took no account of joined files or duplicate texts, and are still read that way.
_VERSION = 2

_WHOLE_NUMBER = re.compile(r"-?\d+")
_FAILED_FORMULA = re.compile(r"#(N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|count|average|mean):?", re.IGNORECASE)
_CORRECT_IT = "correct it, or delete the row"
_NO_NUMBER = {"n/a", "na", "nan", "null", "none", "inf", "infinity", "-", "?"}


def prepare(
    path: str | Path,
    text: str = "text",
    label: str = "label",
    val_fraction: float = 0.1,
    quotes: bool | None = None,
) -> dict[str, Any]:
    """Pin the rows that `path` has now. It is a file, or a folder with a train and a val file.

    `quotes` says whether quotes enclose cells or are only text, where the file leaves a doubt.
    """
    path = as_path(path)
    files = splits.find_tables(path, READERS)
    for file in files:
        check_size(file, _MAX_GIGABYTES, "a table")
    fraction = None if files[1:] else val_fraction
    tables = [scan_table(TableFile(file, [text, label], quotes), fraction) for file in files]
    train, val = tables[0], tables[-1]
    _check_last_row(train)
    classes = _classes(train)
    for name, line in val.first_lines.items():
        if name not in train.counts:
            fault = f"{files[0].name} has no label {name!r:.60}{suggestion(name[:60], classes)}"
            raise val.source.error(line, fault)
    total, held = sum(map(len, tables)), len(val)
    if val is train:
        held = int(train.held_out().sum())
        splits.check_split(files[0], total, held, val_fraction)
    elif len(shared := val.rows_also_in(train)):
        splits.warn_of_overlap(path, len(shared), f"row {shared[0] + 1} of {files[-1].name}")
    summary = splits.describe(path, classes, total - held, held)

    def pin(table: Table, held_out: bool) -> dict[str, Any]:
        last = table.last_row
        return {
            "version": _VERSION,
            "file": table.source.path.name if path.is_dir() else "",
            "columns": [text, label],
            "quotes": table.source.quotes is not False,
            "rows": len(table),
            "open_row": [len(last.text), len(last.label)] if last.is_open else None,
            "digest": table.digest,
            "val_fraction": fraction,
            "held_out": held_out,
        }

    return summary | {
        "digest": splits.digest([table.digest for table in tables]),
        "train": pin(train, held_out=False),
        "val": pin(val, held_out=True),
    }


class TextTable(Dataset[tuple[str, int]]):
    """Rows are split by a hash of their text, so a repeated text is never on both sides."""

    def __init__(
        self, path: str | Path, samples: Mapping[str, Any], classes: Sequence[str]
    ) -> None:
        file = as_path(path) / samples["file"]
        with reading(file):
            status = file.stat()
        pin = json.dumps({**samples, "held_out": None}, sort_keys=True)
        self._table, held = _load(file, pin, (status.st_ino, status.st_size, status.st_ctime_ns))
        self._rows = (
            range(len(self._table)) if held is None else np.flatnonzero(held == samples["held_out"])
        )
        self._indices = {name: index for index, name in enumerate(classes)}
        self.classes = list(classes)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[str, int]:
        text, label = self._table[int(self._rows[index])]
        return text, self._indices[label]

    def raw(self, index: int) -> dict[str, str]:
        return {"text": self._table[int(self._rows[index])][0]}

    def fingerprint(self) -> str:
        samples = (self[index] for index in range(len(self)))
        return splits.digest_each(samples, before="[[", after=f"], {json.dumps(self.classes)}]")


@functools.lru_cache(maxsize=1)
def _load(file: Path, pin: str, stamp: object) -> tuple[Table, NDArray[np.bool_] | None]:
    """The two splits of a file share one table. `stamp` changes when the file does."""
    samples = json.loads(pin)
    is_current, fraction = samples.get("version", 1) >= _VERSION, samples["val_fraction"]
    source = TableFile(file, samples["columns"], samples.get("quotes", True), joined=is_current)
    table = Table(source, _pinned_rows(source, samples), fraction, keep=True)
    if table.digest != samples["digest"]:
        raise DataError(
            f"the first {samples['rows']} rows of {file} have changed since the run began; "
            "put them back, or start a new run. Rows may be added at the end"
        )
    return table, None if fraction is None else table.held_out(group_copies=is_current)


def _pinned_rows(source: TableFile, samples: Mapping[str, Any]) -> Iterator[TableRow]:
    """A last row that had no line break is cut back to what it was when it was pinned."""
    for number, row in enumerate(read_rows(source, samples["rows"]), 1):
        if number == samples["rows"] and (lengths := samples.get("open_row")):
            row = row._replace(text=row.text[: lengths[0]], label=row.label[: lengths[1]])
        yield row


def _check_last_row(table: Table) -> None:
    """If only the last row has its label, it may be a row of totals or be half written."""
    line, text, label, is_open = table.last_row
    if table.counts[label] > 1:
        return
    if _TOTAL.fullmatch(text) and label[-1].isdigit():
        fault = f"the last row, {text!r}, seems to sum up the others; delete it"
        raise table.source.error(line, fault)
    # Many whole files end with no line break, so it takes a cut label to show a cut row.
    wholes = (each for each in table.counts if each != label and each.startswith(label))
    if is_open and (whole := next(wholes, None)):
        raise table.source.error(
            line,
            f"the last row seems half written: it has no line break, and its label {label!r:.60} "
            f"is the start of {whole!r:.60}. Finish the row or delete it; if it is whole, end it "
            "with a line break",
        )


def _classes(table: Table) -> list[str]:
    lines, spellings = table.first_lines, dict[str, str]()
    for label, line in lines.items():
        if len(label) > _MAX_LABEL_CHARACTERS:
            fault = (
                f"is too long: it has {len(label):,} characters, and the limit is "
                f"{_MAX_LABEL_CHARACTERS:,}; does data.prepare's `label` name the right column?"
            )
        elif "\0" in label:
            fault = f"holds zero bytes, as a half-written file does; {_CORRECT_IT}"
        elif _FAILED_FORMULA.fullmatch(label):
            fault = f"is a spreadsheet's error, {label}; fill it in, or delete the row"
        elif (first := spellings.setdefault(spelling.class_key(label), label)) != label:
            fault = f"{label!r} is {first!r} on line {lines[first]}; spell it one way"
        else:
            continue
        raise table.source.error(line, f"the label {fault}")
    words = [label for label in lines if not _WHOLE_NUMBER.fullmatch(label)]
    # A word that recurs among numbers, such as "3+" or "other", is a class.
    is_stray = sum(table.counts[word] for word in words) == 1 or all(
        word.casefold() in _NO_NUMBER for word in words
    )
    if is_stray and 0 < len(words) < len(lines):
        fault = f"the label is {words[0]!r}, but the others are numbers; {_CORRECT_IT}"
        raise table.source.error(lines[words[0]], fault)
    classes = sorted(lines)
    if len(classes) < 2:
        raise DataError(
            f"{table.source.path} has only the label {classes[0]!r}; a classifier needs two or more"
        )
    return classes if words else sorted(classes, key=int)
