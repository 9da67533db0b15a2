"""Keeps a few rows that the challenger gets wrong and the champion does not."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainrelay import tree
from trainrelay.evaluation.comparison.labels import LabelReader, Labels
from trainrelay.evaluation.comparison.result import WrongRow, shorten
from trainrelay.secrets import is_secret, without_credentials

_MOST_ROWS = 5
_LONGEST_ROW = 160


class NewlyWrong:
    """A classifier's most confident new mistakes, or the rows where a regressor has lost most."""

    def __init__(self, labels: LabelReader) -> None:
        self.labels = labels
        self._worst: list[tuple[float, WrongRow]] = []

    def rows(self) -> list[WrongRow]:
        return [row for _, row in self._worst]

    def add(self, batch: Any, labels: Labels, outputs: Sequence[Any]) -> None:
        """`outputs` are the challenger's and the champion's. Other kinds of output are skipped."""
        new, old = (self._predictions(each, len(labels)) for each in outputs)
        if new is None or old is None:
            return
        describe: Callable[[float], str]
        is_binary = new.shape[1] == 1 and len(self.labels.classes) == 2
        if new.shape[1] == 1 and not is_binary:
            answers, describe = (new[:, 0], old[:, 0]), "{:.6g}".format
            losses = abs(answers[0] - labels) - abs(answers[1] - labels)
        else:
            if is_binary:  # The output is the second class's logit.
                new, old = (np.hstack([np.zeros_like(each), each]) for each in (new, old))
            answers, describe = (new.argmax(1), old.argmax(1)), self.labels.class_name
            wrong = np.flatnonzero((answers[1] == labels) & (answers[0] != labels))
            losses = np.zeros(len(labels))
            losses[wrong] = 1 + new[wrong, answers[0][wrong]] - new[wrong, answers[1][wrong]]
        least = self._worst[-1][0] if len(self._worst) == _MOST_ROWS else 0
        worse = np.flatnonzero(losses > least)
        for index in worse[np.argsort(-losses[worse], kind="stable")[:_MOST_ROWS]]:
            told = (shorten(describe(each[index])) for each in (labels, answers[1], answers[0]))
            truth, champion, challenger = told
            fields = _describe_fields(batch.raw[index]) if batch.raw else None
            row = WrongRow(batch.rows[index].number, truth, champion, challenger, fields)
            self._worst.append((float(losses[index]), row))
        self._worst = sorted(self._worst, key=lambda entry: -entry[0])[:_MOST_ROWS]

    def _predictions(self, outputs: Any, rows: int) -> NDArray[Any] | None:
        read = getattr(self.labels.objective, "predictions", None)
        found = read(outputs) if callable(read) else next(iter(tree.tensors(outputs)), None)
        if not isinstance(found, torch.Tensor) or found.shape[:1] != (rows,) or found.ndim > 2:
            return None
        return found.float().numpy().reshape(rows, -1)


def _describe_fields(row: Mapping[str, Any]) -> str:
    def describe(key: str, value: Any) -> str:
        if isinstance(value, bytes | bytearray):
            return f"{len(value):,} bytes"
        return "***" if is_secret(str(key), str(value)) else without_credentials(str(value))

    return shorten(", ".join(f"{key}: {describe(key, row[key])}" for key in row), _LONGEST_ROW)
