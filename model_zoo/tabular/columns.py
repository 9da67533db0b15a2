"""What each column of a table is, and its scaling or vocabulary."""

import re
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrelay.errors import DataError
from trainrelay.model_zoo._readers import spelling
from trainrelay.model_zoo.processors.tabular import category_key
from trainrelay.model_zoo.tabular.table import Column, ColumnTable

MAX_CATEGORIES, MAX_CLASSES = 1000, 1000

_MIN_CATEGORY_ROWS = 2
# Up to so many different whole numbers are taken for classes, or beside words for categories.
_FEW = 10
_ROW_NUMBER = re.compile(r"(?i:(.*[ _.-])?id|index|row[ _]?(number)?|unnamed: \d+)|.*[a-z]I[Dd]")
_CODE = r"^0\d+$"
_DATE = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T].*)?$"
_FORMATTED = r"^[-+]?\p{Sc}? ?[-+]?\d[\d.,'\p{Zs}]*[%\p{Sc}]?$"
_TOTAL = r"(?i)^((grand |sub)?totals?|sum|average|mean):?$"


def is_row_number(column: Column) -> bool:
    """It says nothing about new rows, and in a sorted table it would give the answer away."""
    if np.isnan(numbers := column.numbers).any() or (numbers % 1).any():
        return False
    if _ROW_NUMBER.fullmatch(column.name):
        return len(np.unique(numbers)) > 0.9 * len(numbers)
    return len(numbers) > _FEW and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def holds_dates(column: Column) -> bool:
    return column.is_word.any() and bool((column.matching(_DATE) | column.is_blank).all())


def holds_numbers(table: ColumnTable, column: Column, otherwise: str) -> bool:
    """Refuses numbers with a few words among them. `otherwise` is the way out to suggest."""
    is_word, is_number = column.is_word, ~np.isnan(column.numbers)
    if not is_word.any():
        return not column.matching(_CODE).any()
    row, is_formatted = int(is_word.argmax()), column.matching(_FORMATTED)
    fault = f"{column.name!r} has {column[row]!r:.60}"
    # An address such as 10.0.0.1 is no number in any notation.
    if is_formatted[is_word].all() and not column.matching(r"^\d+(\.\d+){3}$").any():
        advice = "write plain numbers with a decimal point, such as 1234.5"
        raise table.error(row, f"{fault}, a number in a display format; {advice}, or {otherwise}")
    numbers, words = len(np.unique(column.numbers[is_number])), len(column.distinct(is_word)[0])
    is_stray = is_word.sum() == 1 and is_number.sum() > _FEW
    if is_stray or (numbers > _FEW and words * _FEW < numbers):
        advice = "correct it or leave the cell empty"
        raise table.error(
            row, f"{fault}, but its other cells are numbers; {advice}, or {otherwise}"
        )
    return False


def check_last_row(table: ColumnTable) -> None:
    for column in table.columns.values():
        if np.flatnonzero(column.matching(_TOTAL)).tolist() == [last := len(table) - 1]:
            fault = f"the last row, {column[last]!r}, seems to sum up the others; delete it"
            raise table.error(last, fault)


def fit_numbers(column: Column, train: NDArray[np.bool_]) -> dict[str, Any] | None:
    """The scale comes from quantiles, which outliers do not move. None if nothing varies."""
    known = (numbers := column.numbers[train])[~np.isnan(column.numbers[train])]
    has_gaps = len(known) < len(numbers)
    if not len(known) or (known.min() == known.max() and not has_gaps):
        return None
    low, median, high = np.percentile(known, [16, 50, 84])
    scale = (high - low) / 2 or known.std() or 1.0
    fitted = {"median": float(median), "scale": float(scale), "flags_missing": has_gaps}
    return {"name": column.name, **fitted}


def fit_categories(column: Column, train: NDArray[np.bool_]) -> dict[str, Any] | None:
    """None if nothing varies, or if hardly a value recurs, as with names and free text."""
    texts, indices = column.distinct(train)
    counts = Counter[str]()
    for text, count in zip(texts, np.bincount(indices).tolist(), strict=True):
        counts[category_key(text)] += count
    common = sorted(counts, key=lambda key: (-counts[key], key))[:MAX_CATEGORIES]
    kept = sorted(key for key in common if counts[key] >= _MIN_CATEGORY_ROWS)
    if len(counts) < 2 or sum(counts[key] for key in kept) * _FEW < len(indices):
        return None
    return {"name": column.name, "categories": kept}


def class_name(cell: str) -> str:
    """A column of whole numbers comes back from pandas as 1.0, and one of booleans as True."""
    key = category_key(cell)
    return key if re.fullmatch(r"-?\d+|true|false", key) else spelling.to_nfc(cell)


def is_regression(table: ColumnTable, target: Column) -> bool:
    if not holds_numbers(table, target, "give data.prepare `task: classification`"):
        return False
    values = np.unique(target.numbers[~target.is_blank])
    return len(values) > _FEW or bool((values % 1).any())


def find_classes(table: ColumnTable, target: Column, labelled: NDArray[np.bool_]) -> list[str]:
    """From all rows, so that a class that only validation has still counts as missed."""
    names = set(map(class_name, target.distinct(labelled)[0]))
    where = f"{table.path}: {target.name!r} has"
    if len(names) < 2:
        raise DataError(f"{where} only the label {names.pop()!r}; a classifier needs two or more")
    if len(names) > MAX_CLASSES:
        problem = f"{len(names):,} different labels, and the limit is {MAX_CLASSES:,}"
        raise DataError(f"{where} {problem}; is it the right column?")
    if pair := spelling.find_two_spellings(sorted(names)):
        raise DataError(f"{where} both {pair[0]!r} and {pair[1]!r}; spell the label one way")
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)
