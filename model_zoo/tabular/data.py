"""A table's rows as a data set. Its tensors come from the processor that ships with the model."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from trainrelay.errors import DataError, RecipeError, suggestion
from trainrelay.model_zoo._readers import splits
from trainrelay.model_zoo._readers.files import as_path, reading
from trainrelay.model_zoo.processors.tabular import Tabular
from trainrelay.model_zoo.tabular import columns
from trainrelay.model_zoo.tabular.table import Column, ColumnTable

log = logging.getLogger(__name__)

_TASKS = ("auto", "classification", "regression")
_NAMES_SHOWN = 12
_MAX_TARGET = 1e30  # The model computes in float32.

Names = str | Sequence[str]


def prepare(
    path: str | Path,
    target: str,
    task: str = "auto",
    ignore: Names = (),
    categories: Names = (),
    split_by: Names = (),
    val_fraction: float = 0.2,
) -> dict[str, Any]:
    """Pin the rows that `path` has now, and fit each column to the training rows.

    `categories` names columns that are no quantities although they hold numbers. Rows that agree
    in `split_by` go to the same side.
    """
    if task not in _TASKS:
        raise RecipeError(f"data.prepare has no task {task!r}{suggestion(str(task), _TASKS)}")
    target, ignore, categories, split_by = str(target), *map(_names, (ignore, categories, split_by))
    table = ColumnTable(as_path(path), [target, *categories, *split_by], ignore)
    for name in (target, *ignore, *categories, *split_by):
        if name not in table.columns:
            hint = suggestion(name, [each[:40] for each in table.columns])
            raise DataError(f"{table.path} has no column {name!r}{hint}")
    columns.check_last_row(table)
    others = [column for name, column in table.columns.items() if name != target]
    ids = [column.name for column in others if columns.names_rows(column)]
    features = [
        column
        for column in others
        if column.name not in (*ignore, *ids) and not columns.is_row_number(column)
    ]
    split: dict[str, Any] = {
        "by": split_by or [column.name for column in features],
        "fraction": val_fraction,
        "grouped": bool(split_by),
        "id_column": ids[0] if ids and not split_by else None,
    }
    regression = _is_regression(table, table.columns[target], task)
    labelled, held = _labelled(table.columns[target], regression), table.held_out(**split)
    if not labelled.any():
        raise DataError(f"{table.path}: no row has a value in {target!r}")
    if not labelled.all():
        log.warning("%s: %d rows have no %r, and are left out", path, (~labelled).sum(), target)
    train, val = labelled & ~held, labelled & held
    splits.check_split(table.path, int(labelled.sum()), int(val.sum()), val_fraction)
    fitted = [found for each in features if (found := _fit(table, each, train, categories))]
    if not fitted:
        raise DataError(f"{table.path} has no column besides {target!r} to learn from")
    if regression:
        if (too_large := abs(table.columns[target].numbers) > _MAX_TARGET).any():
            fault = f"{target!r} is past the limit of {_MAX_TARGET:g}; use larger units"
            raise table.error(int(too_large.argmax()), fault)
        values = table.columns[target].numbers[train]
        outcome: dict[str, Any] = {"mean": values.mean(), "scale": values.std() or 1.0}
        counts = f"{train.sum()} samples to train and {val.sum()} to validate"
        log.info("%s: %s, to predict the number %r", table.path, counts, target)
    else:
        outcome = {"classes": columns.find_classes(table, table.columns[target], labelled)}
        splits.describe(table.path, outcome["classes"], train.sum(), val.sum())
        _warn_of_rare_classes(table, target, outcome["classes"], train, val)
    if split["id_column"]:
        log.info("split by: %r", split["id_column"])
    _log_columns(table, target, fitted)
    return {
        "columns": fitted,
        "target": {"name": target, **outcome},
        "split": split,
        "pin": {"names": list(table.columns), "ignore": ignore, "rows": len(table)},
        "digest": table.digest(),
    }


def _names(given: Names) -> list[str]:
    return list(map(str, given if isinstance(given, list | tuple) else [given]))


def _is_regression(table: ColumnTable, target: Column, task: str) -> bool:
    if task == "regression" and target.is_word.any():
        row = int(target.is_word.argmax())
        raise table.error(row, f"{target.name!r} should be a number, not {target[row]!r:.60}")
    return columns.is_regression(table, target) if task == "auto" else task == "regression"


def _labelled(target: Column, regression: bool) -> NDArray[np.bool_]:
    return ~target.is_blank if regression else columns.has_label(target)


def _warn_of_rare_classes(
    table: ColumnTable,
    target: str,
    classes: Sequence[str],
    train: NDArray[np.bool_],
    val: NDArray[np.bool_],
) -> None:
    for rows, outcome in ((train, "trains, so it is not learned"), (val, "validates")):
        present = set(map(columns.class_name, table.columns[target].distinct(rows)[0]))
        if absent := [name for name in classes if name not in present]:
            more = f" (and {len(absent) - 1} more)" if absent[1:] else ""
            problem = f"no row of the class {absent[0]!r}{more} {outcome}"
            log.warning("%s: %s; add rows of it", table.path, problem)


def _fit(
    table: ColumnTable, column: Column, train: NDArray[np.bool_], categories: Sequence[str]
) -> dict[str, Any] | None:
    if column.name not in categories and not columns.is_id(column):
        if columns.holds_dates(column):
            return None
        otherwise = "list the column in data.prepare's `categories` or `ignore`"
        if columns.holds_numbers(table, column, otherwise):
            return columns.fit_numbers(column, train)
    return columns.fit_categories(column, train)


def _log_columns(table: ColumnTable, target: str, fitted: Sequence[Mapping[str, Any]]) -> None:
    used = {target, *(each["name"] for each in fitted)}
    kinds = {
        "numbers": [each["name"] for each in fitted if "categories" not in each],
        "categories": [each["name"] for each in fitted if "categories" in each],
        "left out": [name for name in table.columns if name not in used],
    }
    for kind, names in kinds.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
        if names:
            log.info("%s: %s%s", kind, ", ".join(map(repr, names[:_NAMES_SHOWN])), more)


class TableRows(Dataset[dict[str, Tensor]]):
    """`prepared` is the result of `prepare`, and `split` is train or val."""

    def __init__(self, path: str | Path, prepared: Mapping[str, Any], split: str) -> None:
        with reading(file := as_path(path)):
            status = file.stat()
        pin, stamp = prepared["pin"], (status.st_ino, status.st_size, status.st_ctime_ns)
        names, ignore = tuple(pin["names"]), tuple(pin["ignore"])
        self._table = _load(file, names, ignore, pin["rows"], prepared["digest"], stamp)
        self._fingerprint = splits.digest([prepared, split])
        self.classes = prepared["target"].get("classes")
        self._target = self._table.columns[prepared["target"]["name"]]
        chosen = _labelled(self._target, self.classes is None)
        chosen &= self._table.held_out(**prepared["split"]) == (split == "val")
        self._rows = np.flatnonzero(chosen)
        self._tensors = {
            name: torch.from_numpy(array) for name, array in self._encode(prepared, chosen).items()
        }

    def _encode(self, prepared: Mapping[str, Any], chosen: NDArray[np.bool_]) -> dict[str, Any]:
        processor, arrays = Tabular(prepared["columns"], prepared["target"]), {}
        numbers, categories = [], []
        for fitted in prepared["columns"]:
            column = self._table.columns[fitted["name"]]
            if "categories" in fitted:
                texts, at = column.distinct(chosen)
                categories.append(np.array([processor.index(column.name, t) for t in texts])[at])
            else:
                numbers.append(column.numbers[chosen])
        if numbers:
            arrays["numbers"] = processor.scaled(np.stack(numbers, 1))
        if categories:
            arrays["categories"] = np.stack(categories, 1)
        if self.classes is None:
            return {**arrays, "labels": self._target.numbers[chosen].astype(np.float32)}
        texts, at = self._target.distinct(chosen)
        labels = [self.classes.index(columns.class_name(text)) for text in texts]
        return {**arrays, "labels": np.array(labels)[at]}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: tensor[index] for name, tensor in self._tensors.items()}

    def raw(self, index: int) -> dict[str, str | None]:
        """Columns that were left out are there too, for `promote.slices` and `group_by`."""
        row, others = int(self._rows[index]), self._table.columns.values()
        return {each.name: each[row] for each in others if each is not self._target}

    def truth(self, index: int) -> float | str:
        if self.classes is None:
            return float(self._target.numbers[self._rows[index]])
        return str(self.classes[self._tensors["labels"][index]])

    def fingerprint(self) -> str:
        return self._fingerprint


@functools.lru_cache(maxsize=1)
def _load(
    file: Path, names: Sequence[str], ignore: Sequence[str], rows: int, digest: str, stamp: object
) -> ColumnTable:
    """The two splits share one table. `stamp` changes when the file does."""
    table = ColumnTable(file, names, ignore, rows)
    if table.digest() != digest:
        raise DataError(
            f"the first {rows} rows of {file} have changed since the run began; "
            "put them back, or start a new run. Rows may be added at the end"
        )
    return table
