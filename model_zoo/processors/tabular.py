"""A table's row to scaled numbers and category indices, and the model's output to an answer.

A version holds a copy of this file, so it imports neither torch nor trainrelay.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

LIMIT = 3.0
"""A scaled number stays between -LIMIT and LIMIT, so that an outlier cannot swamp the others."""

_TOP = 5
_GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")


def category_key(cell: str | None) -> str:
    """Equal for cells that differ in case or spacing, or as 7 and 7.0. A missing one gives ""."""
    key = " ".join(unicodedata.normalize("NFC", cell or "").casefold().split())
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(key)) else key


def count_numbers(columns: Sequence[Mapping[str, Any]]) -> int:
    return sum(1 + each["flags_missing"] for each in columns if "categories" not in each)


class Tabular:
    """`columns` and `target` were fitted to the training rows, by `tabular.data:prepare`."""

    def __init__(self, columns: Sequence[Mapping[str, Any]], target: Mapping[str, Any]) -> None:
        self.fields = {c["name"]: "string?" if "categories" in c else "number?" for c in columns}
        self.classes = target.get("classes")
        numeric = [each for each in columns if "categories" not in each]
        self._numeric = [each["name"] for each in numeric]
        self._medians = np.array([each["median"] for each in numeric])
        self._scales = np.array([each["scale"] for each in numeric])
        self._flagged = np.array([each["flags_missing"] for each in numeric], bool)
        self._indices = {
            each["name"]: {key: index for index, key in enumerate(each["categories"], 1)}
            for each in columns
            if "categories" in each
        }

    def preprocess(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, NDArray[Any]]:
        inputs: dict[str, NDArray[Any]] = {}
        if self._numeric:
            numbers = [[row[name] for name in self._numeric] for row in rows]
            inputs["numbers"] = self.scaled(np.array(numbers, np.float64))
        if self._indices:
            indices = [[self.index(name, row[name]) for name in self._indices] for row in rows]
            inputs["categories"] = np.array(indices, np.int64)
        return inputs

    def scaled(self, numbers: NDArray[np.float64]) -> NDArray[np.float32]:
        """A missing number counts as the median. Flags follow for the columns that had gaps."""
        with np.errstate(over="ignore"):
            spread = np.nan_to_num((numbers - self._medians) / self._scales)
        bounded = spread / np.hypot(1, spread / LIMIT)
        return np.hstack([bounded, np.isnan(numbers[:, self._flagged])], dtype=np.float32)

    def index(self, column: str, cell: str | None) -> int:
        """0 stands for a category that training saw rarely or never.

        A gap may be written otherwise than in training, as when pandas has read NA as null.
        """
        known, key = self._indices[column], category_key(cell)
        if key in _GAPS and key not in known:
            key = next((gap for gap in _GAPS if gap in known), key)
        return known.get(key, 0)

    def postprocess(
        self, outputs: Mapping[str, NDArray[Any]], rows: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        values = next(iter(outputs.values())).astype(np.float64)
        if self.classes is None:
            return [{"value": value} for value in values.reshape(-1).tolist()]
        scores = np.exp(values - values.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
        order = np.argsort(-scores, 1, kind="stable")[:, :_TOP].tolist()
        tops = (
            [{"label": self.classes[index], "score": own[index]} for index in best]
            for own, best in zip(scores.tolist(), order, strict=True)
        )
        return [{**top[0], "top": top} for top in tops]
