"""Puts the champion's outputs in the challenger's terms, so that one objective can score both."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainrelay import tree
from trainrelay.artifact.processor_runtime import Prediction
from trainrelay.artifact.schema import TensorInfo
from trainrelay.errors import TrainrelayError
from trainrelay.evaluation.scores import Batch
from trainrelay.registry.interface import class_names
from trainrelay.registry.scoring.added_classes import ClassShares, match_classes, with_base_rates
from trainrelay.registry.scoring.predictor import Contestant, Outputs, as_structured

_TOLERANCE = 1e-5


class Incomparable(TrainrelayError):
    """No objective could score the two versions' outputs fairly."""


class Translator:
    """An `OutputReader` for the champion, where both versions have a processor."""

    def __init__(self, champion: Contestant, challenger: Contestant, objective: Any) -> None:
        self.champion, self.challenger, self.objective = champion, challenger, objective
        old, new = champion.artifact.metadata, challenger.artifact.metadata
        self.classes, self.new_classes = class_names(old), class_names(new)
        self.places = _places(self.classes, self.new_classes)
        self.sources = _pair_outputs(old["signature"]["outputs"], new["signature"]["outputs"])
        self.axes = {
            spec["name"]: _class_axis(source, len(self.classes), spec, len(self.new_classes))
            for source, spec in zip(self.sources, new["signature"]["outputs"], strict=True)
        }
        self.are_logits: set[str] = set()
        self.lacks_classes = len(self.classes) < len(self.new_classes) and any(self.axes.values())
        self.base_rates: ClassShares | None = None
        """Without them, a class that the champion lacks ranks last."""
        fields = old["processor"].get("prediction_fields", [])
        self.fields = ["label"] if "label" in fields else fields
        is_same = old["processor"]["sha256"] == new["processor"]["sha256"]
        self.is_same = is_same and self.classes == self.new_classes
        # The gate has proved that such a version names each of its outputs as `classes` does.
        self.is_plain_classifier = "label" in fields and any(
            self.axes[name] and len(source["shape"]) == 2
            for name, source in zip(self.axes, self.sources, strict=True)
        )

    def __call__(self, outputs: Outputs, inputs: list[Tensor], batch: Batch) -> Any:
        named = zip(self.axes, self.sources, strict=True)
        matched = {name: self._match(name, outputs[source["name"]]) for name, source in named}
        structured = as_structured(matched, inputs, batch)
        if self.is_same:
            return structured
        candidates = [matched]
        if align := getattr(self.objective, "align", None):
            own = tree.map_tensors(torch.clone, structured)
            structured = align(own, batch.data, inputs, self.places)
            candidates.append(dict(zip(matched, tree.tensors(structured), strict=True)))
        if not self.is_plain_classifier:
            self._check_readings(outputs, candidates, batch)
        return self._with_base_rates(structured, self.base_rates) if self.base_rates else structured

    def _with_base_rates(self, structured: Any, rates: ClassShares) -> Any:
        tensors = [
            with_base_rates(each, axis, self.places, rates, name in self.are_logits)
            if axis
            else each
            for (name, axis), each in zip(self.axes.items(), tree.tensors(structured), strict=True)
        ]
        return tree.with_tensors(structured, tensors)

    def _match(self, name: str, output: Tensor) -> Tensor:
        if (axis := self.axes[name]) is None or self.classes == self.new_classes:
            return output
        if output.min() < 0 or output.max() > 1:
            self.are_logits.add(name)
        count = len(self.new_classes)
        return match_classes(output, axis, self.places, count, name in self.are_logits)

    def _check_readings(self, outputs: Outputs, candidates: list[Outputs], batch: Batch) -> None:
        """The challenger's processor must make of a candidate what the champion really answers."""
        answers = self.champion.predictions(outputs, batch.shared.raw)
        for candidate in candidates:
            if (problem := self._misreading(answers, candidate, batch)) is None:
                return
        hint = ""
        if "value" in self.fields:
            hint = ". Give the data set truth(index), and they are compared on `value`"
        raise Incomparable(f"the two processors do not read the outputs alike: {problem}{hint}")

    def _misreading(self, answers: list[Prediction], outputs: Outputs, batch: Batch) -> str | None:
        if self.challenger.processor.drives_model:
            return "the challenger's has predict(run, rows), and so reads only its own"
        try:
            readings = self.challenger.predictions(outputs, batch.shared.raw)
        except Exception as error:
            return f"the challenger's fails on the champion's ({type(error).__name__}: {error})"
        may_grow = len(self.new_classes) > len(self.classes)
        for row, answer, reading in zip(batch.shared.rows, answers, readings, strict=True):
            for field in self.fields:
                lists_classes = answer.get(field) == self.champion.artifact.metadata["classes"]
                if not (lists_classes or _agree(answer.get(field), reading.get(field), may_grow)):
                    return f"they give another `{field}` for row {row.number}"
        return None


def _places(old: list[str], new: list[str]) -> list[int]:
    """Where each old class is among the new. Names that occur twice are paired in their order."""
    free: dict[str, list[int]] = {}
    for place, name in enumerate(new):
        free.setdefault(name, []).append(place)
    if any(not free.get(name) for name in old) or len(old) > len(new):
        raise Incomparable("it has classes that the challenger lacks")
    return [free[name].pop(0) if free[name][1:] else free[name][0] for name in old]


def _pair_outputs(old: list[TensorInfo], new: list[TensorInfo]) -> list[TensorInfo]:
    """The champion's output for each of the challenger's: by name, or else by position."""
    by_name = {each["name"]: each for each in old}
    if all(each["name"] in by_name for each in new):
        return [by_name[each["name"]] for each in new]
    if len(old) == len(new):
        return old
    before, after = (", ".join(each["name"] for each in side) for side in (old, new))
    raise Incomparable(f"its outputs ({before}) cannot stand in for the challenger's ({after})")


def _class_axis(old: TensorInfo, count: int, new: TensorInfo, new_count: int) -> int | None:
    """The axis on which each has an entry for each of its classes: the second, or the last."""
    before, after = old["shape"], new["shape"]
    if not (count and len(before) == len(after) > 1 and "float" in old["dtype"]):
        return None
    return next((n for n in (1, -1) if (before[n], after[n]) == (count, new_count)), None)


def _agree(old: Any, new: Any, may_grow: bool) -> bool:
    """Whether a client finds in `new` what it finds in `old`. Added classes may lengthen a list."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return all(key in new and _agree(old[key], new[key], may_grow) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        fits = len(old) == len(new) or (may_grow and len(old) < len(new))
        return old == new or (fits and all(map(_agree, old, new, [may_grow] * len(old))))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(old == new)
