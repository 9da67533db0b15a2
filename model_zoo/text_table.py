"""Labelled texts in CSV or JSON Lines."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from trainrelay.errors import DataError, suggestion
from trainrelay.model_zoo import _splits
from trainrelay.model_zoo._files import as_path, visible
from trainrelay.model_zoo._records import SUFFIXES, Record, read_records

_WHOLE_NUMBER = re.compile(r"-?\d+")
_FLOAT = re.compile(r"-?\d{1,15}(\.\d+|(\.\d+)?[eE][-+]\d\d?)")
_FAILED_FORMULA = re.compile(r"#(N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_NO_NUMBER = {"n/a", "na", "nan", "null", "none", "inf", "infinity", "-", "?"}


def prepare(
    path: str | Path, text: str = "text", label: str = "label", val_fraction: float = 0.1
) -> dict[str, Any]:
    """Pin the rows that `path` has now. It is a file, or a folder with a train and a val file."""
    path = as_path(path)
    files = _split_files(path) if path.is_dir() else [path]
    tables = [_read(file, text, label) for file in files]
    classes = _classes(files[0], tables[0])
    pins = [
        {
            "file": file.name if path.is_dir() else "",
            "columns": [text, label],
            "rows": len(table),
            "digest": _digest(table),
            "val_fraction": None if files[1:] else val_fraction,
        }
        for file, table in zip(files, tables, strict=True)
    ]
    total, held = sum(map(len, tables)), len(tables[-1])
    if not files[1:]:
        held = sum(_splits.held_out(record.text, val_fraction) for record in tables[0])
        _splits.check_split(files[0], total, held, val_fraction)
    known = set(classes)
    for record in tables[-1]:
        if record.label not in known:
            raise DataError(
                f"{files[-1]}:{record.line}: {files[0].name} has no label {record.label!r}"
                f"{suggestion(record.label, classes)}"
            )
    _splits.announce(path, classes, total - held, held)
    return {
        "classes": classes,
        "num_classes": len(classes),
        "train": {**pins[0], "held_out": False},
        "val": {**pins[-1], "held_out": True},
    }


class TextTable(Dataset[tuple[str, int]]):
    """Rows are split by a hash of their text, so a repeated text is never on both sides."""

    def __init__(
        self, path: str | Path, samples: Mapping[str, Any], classes: Sequence[str]
    ) -> None:
        file = as_path(path) / samples["file"]
        text, label = samples["columns"]
        records = _read(file, text, label, samples["rows"])
        if _digest(records) != samples["digest"]:
            raise DataError(
                f"the first {samples['rows']} rows of {file} have changed since the run began; "
                "put them back, or start a new run. Rows may be added at the end"
            )
        indices = {name: index for index, name in enumerate(classes)}
        fraction = samples["val_fraction"]
        self._samples = [
            (record.text, indices[record.label])
            for record in records
            if fraction is None or _splits.held_out(record.text, fraction) == samples["held_out"]
        ]
        self.classes = list(classes)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self._samples[index]

    def fingerprint(self) -> str:
        return _splits.digest([self._samples, self.classes])


def _split_files(folder: Path) -> list[Path]:
    files = _splits.ready_made(path for path in visible(folder) if path.suffix.lower() in SUFFIXES)
    if not files:
        raise DataError(
            f"{folder} is a folder, but not one of train.csv and val.csv (or .tsv or .jsonl); "
            "name the file itself"
        )
    return files


def _read(file: Path, text: str, label: str, limit: int | None = None) -> list[Record]:
    records = read_records(file, text, label, limit)
    return [record._replace(label=_plain(record.label)) for record in records]


def _plain(label: str) -> str:
    """A column of integers comes back from pandas as 1.0, and from NumPy as 1.0e+00."""
    is_whole = _FLOAT.fullmatch(label) and float(label).is_integer()
    return str(int(float(label))) if is_whole else label


def _digest(records: list[Record]) -> str:
    return _splits.digest([(record.text, record.label) for record in records])


def _classes(file: Path, records: list[Record]) -> list[str]:
    spellings: dict[str, Record] = {}
    for record in records:
        meaning = unicodedata.normalize("NFKC", record.label).casefold().rstrip(".,;")
        first = spellings.setdefault(meaning, record)
        if first.label != record.label:
            raise DataError(
                f"{file}:{record.line}: the label {record.label!r} is {first.label!r} on line "
                f"{first.line}; spell it one way"
            )
    words = [record for record in records if not _WHOLE_NUMBER.fullmatch(record.label)]
    for record in words:
        if _FAILED_FORMULA.fullmatch(record.label):
            raise DataError(
                f"{file}:{record.line}: the label is a spreadsheet's error, {record.label}; "
                "fill it in, or delete the row"
            )
    # A word that recurs among numbers, such as "3+" or "other", is a class.
    is_stray = len(words) == 1 or all(record.label.casefold() in _NO_NUMBER for record in words)
    if is_stray and 0 < len(words) < len(records):
        raise DataError(
            f"{file}:{words[0].line}: the label is {words[0].label!r}, but the others are numbers; "
            "correct it, or delete the row"
        )
    classes = sorted(record.label for record in spellings.values())
    if len(classes) < 2:
        raise DataError(f"{file} has only the label {classes[0]!r}; a classifier needs two or more")
    return classes if words else sorted(classes, key=int)
