"""What a row is: its label, and the fields of its raw row that slices and groups go by."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainrelay import tree
from trainrelay.errors import suggestion
from trainrelay.evaluation.comparison.columns import value_at
from trainrelay.evaluation.comparison.result import CannotCompare
from trainrelay.recipe.sections.promote import CLASS

Labels = NDArray[Any]


class LabelReader:
    """Reads the labels of batches, where each row has one number for a label."""

    def __init__(self, objective: Any, classes: Sequence[Any] | None) -> None:
        self.objective, self.classes = objective, classes or ()
        self._paths: list[tree.KeyPath] | None = None

    def read(self, batch: Any, rows: int) -> Labels | None:
        """`objective.labels(batch)`, or else the only number of a row that is no input."""
        if callable(getattr(self.objective, "labels", None)):
            labels = self.objective.labels(batch)
        else:
            if self._paths is None:
                self._paths = self._find_labels(batch, rows)
            labels = value_at(batch, self._paths[0]) if len(self._paths) == 1 else None
        if not isinstance(labels, torch.Tensor) or labels.numel() != rows:
            return None
        return (labels.double() if labels.is_floating_point() else labels).numpy().reshape(rows)

    def class_name(self, label: float) -> str:
        index = int(label)
        return str(self.classes[index] if 0 <= index < len(self.classes) else index)

    def _find_labels(self, batch: Any, rows: int) -> list[tree.KeyPath]:
        batch, inputs = tree.map_tensors(torch.clone, batch), []
        leaves = tree.leaves(batch)
        with suppress(Exception):  # An objective that only scores has no inputs.
            inputs = tree.tensors(self.objective.inputs(batch))
        return [
            path
            for path, leaf in leaves
            if isinstance(leaf, torch.Tensor) and leaf.numel() == rows
            if not any(leaf is each for each in inputs)
        ]


class FieldReader:
    """Reads the values that `promote.slices.by` and `promote.group_by` name, as text."""

    def __init__(self, names: Sequence[str], labels: LabelReader) -> None:
        self.names, self.labels = names, labels
        self._unseen = dict.fromkeys(names)
        self._known: set[str] = set()

    def read(self, batch: Any, labels: Labels | None) -> dict[str, list[str | None]]:
        """`batch.raw` is read only if it is needed, since that may open a file for each row."""
        return {name: self._read(name, batch, labels) for name in self.names}

    def check_all_seen(self) -> None:
        """Some rows may lack a field, but one that all lack is a mistake."""
        for name in self._unseen:
            raise no_such_field(name, self._known)

    def _read(self, name: str, batch: Any, labels: Labels | None) -> list[str | None]:
        if name == CLASS and labels is not None and (labels % 1 == 0).all():
            self._unseen.pop(name, None)
            return list(map(self.labels.class_name, labels.tolist()))
        raw: Sequence[Mapping[str, Any]] | None = batch.raw
        if name == CLASS and not (raw and CLASS in raw[0]):
            raise CannotCompare(
                "a row's class is not known. Give the objective a method labels(batch) with one "
                "whole number for each row, or name a field of the data set's raw rows"
            )
        if raw is None:
            raise no_raw_rows(name)
        if name in self._unseen:
            self._known.update(str(key) for row in raw for key in row)
            if name in self._known:
                del self._unseen[name]
        return [as_text(row.get(name)) for row in raw]


def no_raw_rows(name: str) -> CannotCompare:
    return CannotCompare(
        f"the data set has no raw rows to read {name} from. Give it a method raw(index) that "
        "returns a dict of fields, or raw_rows() if it is a stream"
    )


def no_such_field(name: str, known: Iterable[str]) -> CannotCompare:
    return CannotCompare(f"no raw row has a field {name}{suggestion(name, known)}")


def as_text(value: Any) -> str | None:
    """7, 7.0 and a tensor that holds 7 are one value. None, NaN and "" are missing."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        value = value.tolist()
    if isinstance(value, float):
        value = None if value != value else int(value) if value.is_integer() else value
    if value is None:
        return None
    return str(value).encode(errors="backslashreplace").decode() or None
