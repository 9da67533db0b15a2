"""What each column of a table is, and its scaling or vocabulary."""

import logging
import re
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrelay.errors import DataError
from trainrelay.model_zoo._readers import spelling
from trainrelay.model_zoo.processors.tabular import category_key
from trainrelay.model_zoo.tabular.table import Column, ColumnTable

log = logging.getLogger(__name__)

MAX_CATEGORIES, MAX_CLASSES = 1000, 1000

_MIN_CATEGORY_ROWS = 2
_SHARE_OF_TYPOS = 0.01
# Up to so many different whole numbers are taken for classes, or beside words for categories.
_FEW = 10
_ID = re.compile(r"(?i:(.*[ _.-])?(id|uuid|guid))|.*[a-z]I[Dd]")
_ROW_NUMBER = re.compile(r"(?i)index|row[ _]?(number)?|unnamed: \d+|#|(.*[ _.-])?n[or]\.?")
_CLASS = re.compile(r"(?i)(.*[ _.-])?(class|label|category|code|id)")
_NUMPY_FLOAT = re.compile(r"-?\d\.\d+e\+\d\d")
_YES_OR_NO = {"yes", "no", "y", "n", "true", "false"}
_CODE = r"^0\d+$"
_DATE = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T].*)?$"
_GROUPED = r"(\d+|\d{1,3}((,\d\d)*[.,'\p{Zs}]\d{3})+)([.,]\d+)?"
_FORMATTED = r"^[-+]?\p{Sc}? ?[-+]?" + _GROUPED + r"\p{Zs}?[%\p{Sc}]?$"
_TOTAL = r"(?i)^((grand |sub)?totals?|sum|average|mean):?$"


def is_id(column: Column) -> bool:
    """Its values name things, which may recur, as shops do."""
    return bool(_ID.fullmatch(column.name)) and not _has_fractions(column)


def names_rows(column: Column) -> bool:
    """An id of the row itself, which the row keeps from one night to the next."""
    return is_id(column) and _hardly_recurs(column)


def is_row_number(column: Column) -> bool:
    """It says nothing about new rows, and in a sorted table it would give the answer away."""
    if column.is_word.any() or _has_fractions(column):
        return False
    if _ROW_NUMBER.fullmatch(column.name):
        return _hardly_recurs(column)
    # Rows may have been deleted since they were numbered.
    steps = np.diff(numbers := column.numbers)
    rises = len(numbers) > _FEW and 0 <= numbers[0] <= _FEW and (steps > 0).all()
    return bool(rises and np.median(steps) == 1)


def _has_fractions(column: Column) -> bool:
    return bool((column.numbers % 1 > 0).any())


def _hardly_recurs(column: Column) -> bool:
    return len(column.distinct(~column.is_blank)[0]) > 0.9 * len(column.cells)


def holds_dates(column: Column) -> bool:
    return bool(column.is_word.any() and (column.matching(_DATE) | column.is_blank).all())


def holds_numbers(table: ColumnTable, column: Column, otherwise: str) -> bool:
    """Refuses numbers with a few words among them. `otherwise` is the way out to suggest."""
    is_word, is_number = column.is_word, ~np.isnan(column.numbers)
    if not is_word.any():
        return _has_fractions(column) or not column.matching(_CODE).any()
    row, is_formatted = int(is_word.argmax()), column.matching(_FORMATTED)
    fault = f"{column.name!r} has {column[row]!r:.60}"
    # An address such as 10.0.0.1 is no number in any notation.
    if is_formatted[is_word].all() and not column.matching(r"^\d+(\.\d+){3}$").any():
        advice = "write plain numbers with a decimal point, such as 1234.5"
        raise table.error(row, f"{fault}, a number in a display format; {advice}, or {otherwise}")
    numbers, words = len(np.unique(column.numbers[is_number])), len(column.distinct(is_word)[0])
    is_stray = is_word.sum() == 1 and is_number.sum() > _FEW
    # Many different words that hold digits are codes, as in tickets 3101 and PC 17599.
    are_codes = words > _FEW and column.matching(r"\d")[is_word].all()
    if are_codes and not _has_fractions(column) and is_word.mean() > _SHARE_OF_TYPOS:
        return False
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
    peak = abs(known).max() or 1.0  # The squares of huge numbers would overflow.
    scale = (high - low) / 2 or (known / peak).std() * peak or 1.0
    # Where most rows have one value, such as 0, it is the others that must be told apart.
    others = known[known != median]
    if 2 * len(others) < len(known) and len(np.unique(others)) > _FEW:
        scale = np.median(abs(others - median))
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
    key = category_key(repr(float(cell)) if _NUMPY_FLOAT.fullmatch(cell) else cell)
    return key if re.fullmatch(r"-?\d+|true|false", key) else spelling.to_nfc(cell)


def is_regression(table: ColumnTable, target: Column) -> bool:
    if not holds_numbers(table, target, "give data.prepare `task: classification`"):
        return False
    values = np.unique(target.numbers[~target.is_blank])
    if _has_fractions(target):
        return True
    if len(values) <= _FEW or (_CLASS.fullmatch(target.name) and len(values) <= MAX_CLASSES):
        return False
    if len(values) <= _FEW**2 and values[-1] - values[0] < len(values):
        found = f"{target.name!r} has the whole numbers from {values[0]:.0f} to {values[-1]:.0f}"
        advice = "If they are classes, give data.prepare `task: classification`"
        log.warning("%s: %s, and is taken for a quantity. %s", table.path, found, advice)
    return True


def has_label(target: Column) -> NDArray[np.bool_]:
    """NA and its like are gaps, but "none" may be a class, and so may NA beside EU and APAC."""
    labels = target.distinct(target.is_word)[0]
    labelled = ~target.is_blank
    if not {label.lower() for label in labels} <= _YES_OR_NO:
        labelled |= target.matching("(?i)^none$")
        if all(re.fullmatch("[A-Z]{2,5}", label) for label in labels):
            labelled |= target.matching("^NA$")
    return labelled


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
    _check_last_label(table, target, labelled)
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def _check_last_label(table: ColumnTable, target: Column, labelled: NDArray[np.bool_]) -> None:
    """A cut label would become a class, which every later version would be declined for lacking."""
    texts, indices = target.distinct(labelled)
    last = texts[indices[-1]]
    is_new = labelled[-1] and (indices == indices[-1]).sum() == 1
    wholes = [text for text in texts if text != last and text.startswith(last)]
    if is_new and wholes and table.ends_in(last):
        fault = f"the last row seems half written: {last!r:.60} is the start of {wholes[0]!r:.60}"
        advice = "Finish the row or delete it; if it is whole, end it with a line break"
        raise table.error(len(table) - 1, f"{fault}. {advice}")
