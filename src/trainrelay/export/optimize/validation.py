"""Compares a candidate with the full-precision file, on the rows and sizes that the gate ran."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainrelay import tree
from trainrelay.evaluation.comparison.paired_pass import PairedPass
from trainrelay.evaluation.scores import Batch, Predictor
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.formats.base import Runner
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.gate.resize import resized
from trainrelay.export.reference_model import Inputs, Row
from trainrelay.export.signature.signature import Signature
from trainrelay.process import child
from trainrelay.recipe.sections.promote import PromoteConfig

# One-sided, so the interval with both of its ends holds 95%.
_CONFIDENCE = 0.975
# The full-precision file's outputs are kept up to this size, and beyond it computed again.
_KEPT_BYTES = 256 << 20
# An answer that is a number has changed if it has moved by this share of the batch's mean size.
_MOVED = 0.01


@dataclass
class Measurement:
    metrics: dict[str, float]
    full_precision_metrics: dict[str, float]
    drop: float
    """Above 0 is worse, whether the best value of the metric is its min or its max."""
    changed_answers: float
    paired: PairedPass

    @cached_property
    def interval(self) -> list[float] | None:
        margin = self.paired.result().margin
        return None if margin is None else [self.drop - margin, self.drop + margin]


class _Answered(NamedTuple):
    rows: list[Row]
    outputs: tuple[Any, Any]
    """The candidate's and the full-precision file's, as the objective expects them."""
    raw: None = None


@dataclass
class _Side(Predictor):
    index: int

    def predict(self, batch: Batch) -> Any:
        return tree.map_tensors(torch.clone, batch.shared.outputs[self.index])


class CandidateValidator:
    """Its methods raise `CannotShip` where a candidate fails, or gives outputs of another kind."""

    def __init__(
        self, signature: Signature, full: Runner, findings: GateFindings, monitor: Mapping[str, str]
    ) -> None:
        self.signature, self.reference = signature, signature.reference
        self.full, self.findings, self.monitor = full, findings, monitor
        self._structure = self.reference.outputs(signature.example())
        self._kept: dict[tuple[int, int], list[Tensor]] = {}
        self._kept_bytes = 0

    def measure(self, candidate: Runner, alone: bool = False) -> Measurement:
        """On the validation batches, or with `alone` on one row at a time."""
        reference, name, counts = self.reference, self.monitor["metric"], [0, 0]

        def batches() -> Iterator[Batch]:
            for number, rows in enumerate(self._groups(alone)):
                data = reference.batch(rows)
                given = tree.tensors(reference.inputs(data))
                wanted = self._full_outputs(rows, given)
                got = self._run(candidate, given, wanted)
                changed = changed_answers(wanted[0], got[0])
                counts[:] = counts[0] + int(changed.sum()), counts[1] + changed.numel()
                outputs = tuple(tree.with_tensors(self._structure, each) for each in (got, wanted))
                yield Batch(number, data, _Answered(rows, (outputs[0], outputs[1])))

        settings, seed = PromoteConfig(confidence=_CONFIDENCE), reference.builder.recipe.seed
        paired = PairedPass(reference.objective, self.monitor, settings, seed, None)
        new, old = (each.compute() for each in paired.score([_Side(0), _Side(1)], batches()))
        drop = old[name] - new[name] if self.monitor["mode"] == "max" else new[name] - old[name]
        return Measurement(new, old, drop, counts[0] / max(counts[1], 1), paired)

    def check_sizes(self, candidate: Runner) -> None:
        for inputs in child.with_heartbeats(self._checked_inputs()):
            try:
                wanted = self.full(given := tree.tensors(inputs))
            except Exception:  # not every size suits every model
                continue
            self._run(candidate, given, wanted)

    @cached_property
    def typical_row(self) -> list[Tensor]:
        """The inputs of the row of median size among the first, or of a larger one that runs."""
        rows = [tree.tensors(self.reference.inputs_of([r])) for r in self.signature.first_rows]
        rows.sort(key=lambda inputs: sum(each.numel() for each in inputs))
        try:
            self.full(median := rows[len(rows) // 2])
        except Exception:  # a row may be too short for the model until it is padded
            return tree.tensors(self.signature.longest_row(1))
        return median

    def _groups(self, alone: bool) -> Iterator[list[Row]]:
        for rows in self.reference.groups(self.findings.rows):
            yield from ([row] for row in rows) if alone else [rows]

    def _checked_inputs(self) -> Iterator[Inputs]:
        signature, reference = self.signature, self.reference
        for size in sorted(self.findings.batch_sizes):
            yield reference.inputs_of(list(islice(cycle(signature.first_rows), size)))
        for row in signature.extremes.rows():
            yield reference.inputs_of([row])
        unseen = set(self.findings.shapes)
        for rows in self._groups(alone=True) if len(unseen) > 1 else ():
            inputs = reference.inputs_of(rows)
            if (shapes := tuple(tuple(each.shape) for each in tree.tensors(inputs))) in unseen:
                unseen.remove(shapes)
                yield inputs
        named = list(signature.unvaried_named_axes().values())
        together = [[axis for axes in named for axis in axes]] if len(named) > 1 else []
        for axes in [*signature.row_sizes.varying_together(), *named, *together]:
            (index, axis), longest = axes[0], signature.longest_row(2 if signature.batched else 1)
            yield from resized(longest, axes, *signature.row_sizes.ranges[index][axis])

    def _full_outputs(self, rows: list[Row], given: list[Tensor]) -> list[Tensor]:
        if (outputs := self._kept.get(key := (rows[0].number, len(rows)))) is None:
            outputs = self.full(given)
            self._kept_bytes += sum(each.nbytes for each in outputs)
            if self._kept_bytes <= _KEPT_BYTES:
                self._kept[key] = outputs
        return outputs

    def _run(
        self, candidate: Runner, given: list[Tensor], wanted: Sequence[Tensor]
    ) -> list[Tensor]:
        case = "on inputs of shape " + ", ".join(str(list(each.shape)) for each in given)
        try:
            outputs = candidate(given)
        except Exception as error:
            raise CannotShip(f"it fails {case}: {last_line(error)}") from error
        names, open_axes = self.signature.interface.outputs, self.signature.open_outputs
        for index, (name, want, got) in enumerate(zip(names, wanted, outputs, strict=True)):
            # The number of a detector's boxes, for one, depends on its scores.
            sizes = enumerate(zip(want.shape, got.shape, strict=False))
            other = [axis for axis, (a, b) in sizes if a != b and (index, axis) not in open_axes]
            if other or want.ndim != got.ndim:
                raise CannotShip(
                    f"{name} has shape {list(got.shape)}, not {list(want.shape)}, {case}"
                )
            finite = want.isfinite() if want.shape == got.shape else want.isfinite().all()
            if (finite & ~got.isfinite()).any():
                raise CannotShip(f"{name} is not finite {case}")
        return outputs


def changed_answers(wanted: Tensor, got: Tensor) -> Tensor:
    """For each answer in an output, whether it is another. Of several scores, the best answers."""
    class_axis = 1 if wanted.ndim > 3 else -1
    if wanted.is_floating_point() and wanted.ndim > 1 and wanted.shape[class_axis] > 1:
        wanted, got = wanted.argmax(class_axis), got.argmax(class_axis)
    if wanted.shape != got.shape:
        return torch.ones(max(wanted.numel(), 1), dtype=torch.bool)
    if wanted.is_floating_point():
        return (got - wanted).abs() > _MOVED * wanted.abs().mean()
    return got != wanted
