"""Checks that a classifier's `label` is the name that `classes` gives to the model's answer.

The label need not be that of the largest output, since a processor may have its own thresholds.
It must be so where the model is certain, which is tried with outputs that are made up.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from trainrelay.artifact.processor_runtime import Arrays, Prediction, RawRow
from trainrelay.export.errors import CannotShip
from trainrelay.export.gate.compare import Array
from trainrelay.export.processor.isolated import ProcessorFailed

# The output for the right class and for the others: as logits, and as probabilities.
_CERTAIN = ((15.0, -15.0), (1.0, 0.0))
_MOST_CLASSES_TRIED = 1024
_ADVICE = "Give the processor the classes that the data has, in their order: $dataset.classes"


class LabelCheck:
    def __init__(
        self,
        classes: list[Any],
        output_names: Sequence[str],
        postprocess: Callable[[Arrays, list[RawRow]], list[Prediction]],
    ) -> None:
        self.classes, self.output_names, self.postprocess = classes, output_names, postprocess
        self._names, self._confirmed = set(map(str, classes)), set[int]()

    def check(
        self, first: int, rows: list[RawRow], outputs: Arrays, predictions: list[Prediction]
    ) -> None:
        """`first` is the number of the batch's first row."""
        labels = [each.get("label") for each in predictions]
        for number, label in enumerate(labels, first):
            if label is not None and str(label) not in self._names:
                problem = f"row {number} gets the label {label!r}, which is not among the classes"
                raise CannotShip(f"{problem} {str(self.classes)[:200]}", _ADVICE)
        if "label" not in predictions[0] or not (scored := self._scored(outputs, len(rows))):
            return
        name = self.output_names[scored[0]]
        answers = dict(enumerate(self._answers(outputs[scored[0]])))
        for place, answer in answers.items():
            if str(labels[place]) != str(self.classes[answer]):
                self._confirm(answer, first, place, rows, outputs, f"{name!r} picks")
        if len(outputs) == 1 and first == 0:  # the classes that the model never picks count too
            step = -(-len(self.classes) // _MOST_CLASSES_TRIED)
            untried = list(range(0, len(self.classes), step))
            for start in range(0, len(untried), len(rows)):
                chosen = (untried[start : start + len(rows)] * len(rows))[: len(rows)]
                if wrong := self._mislabelled(chosen, rows, outputs):
                    place, label = wrong
                    raise self._refusal(place, label, chosen[place], f"{name!r} is made to pick")

    def _confirm(
        self, answer: int, first: int, place: int, rows: list[RawRow], outputs: Arrays, how: str
    ) -> None:
        if answer not in self._confirmed:
            if wrong := self._mislabelled([answer] * len(rows), rows, outputs):
                raise self._refusal(first + place, wrong[1], answer, how)
            self._confirmed.add(answer)

    def _refusal(self, number: int, label: Any, answer: int, how: str) -> CannotShip:
        problem = f"row {number} gets the label {label!r} when the output {how} class {answer}"
        return CannotShip(f"{problem}, which is {self.classes[answer]!r} in classes", _ADVICE)

    def _mislabelled(
        self, answers: list[int], rows: list[RawRow], outputs: Arrays
    ) -> tuple[int, Any] | None:
        """The place and the label of a row that is wrong although the model is certain."""
        wrong = None
        for high, low in _CERTAIN:
            made_up = list(outputs)
            for index in self._scored(outputs, len(rows)):
                made_up[index] = _certain(outputs[index], np.array(answers), high, low)
            with suppress(ProcessorFailed):  # it may take only one of the two kinds
                labels = [each.get("label") for each in self.postprocess(made_up, rows)]
                pairs = enumerate(zip(labels, answers, strict=True))
                found = [(i, got) for i, (got, k) in pairs if str(got) != str(self.classes[k])]
                if not found:
                    return None
                wrong = wrong or found[0]
        return wrong

    def _scored(self, outputs: Arrays, count: int) -> list[int]:
        """The outputs that have a score for each class, or else one score for two classes."""
        choices: list[list[tuple[int, ...]]] = [[(count, len(self.classes))]]
        if len(self.classes) == 2 and len(outputs) == 1:
            choices.append([(count,), (count, 1)])
        floats = {i: each.shape for i, each in enumerate(outputs) if each.dtype.kind == "f"}
        found = ([i for i, shape in floats.items() if shape in shapes] for shapes in choices)
        return next(filter(None, found), []) if len(self.classes) > 1 else []

    def _answers(self, output: Array) -> list[int]:
        scores = output.reshape(len(output), -1)
        return list(map(int, scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > 0.5))


def _certain(output: Array, answers: Array, high: float, low: float) -> Array:
    width = output.size // len(output)
    chosen = answers[:, None] == (np.arange(width) if width > 1 else 1)
    return np.where(chosen, high, low).astype(output.dtype).reshape(output.shape)
