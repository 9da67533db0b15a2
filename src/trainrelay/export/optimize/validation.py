"""Compares a candidate with the full-precision file, on the rows and sizes that the gate ran."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainrelay import tree
from trainrelay.evaluation.comparison.paired_pass import PairedPass
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.evaluation.scores import Batch, Predictor
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.formats.base import Runner
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.gate.resize import resized
from trainrelay.export.optimize.answers import changed_answers, sums_of_squares
from trainrelay.export.optimize.base import Measurement, OutOfTime, OutputError
from trainrelay.export.reference_model import Inputs, Row
from trainrelay.export.signature.signature import Signature
from trainrelay.process import child
from trainrelay.recipe.sections.promote import PromoteConfig

# One-sided, so the interval with both of its ends holds 95%.
_CONFIDENCE = 0.975
# The full-precision file's outputs are kept up to this size, and beyond it computed again.
_KEPT_BYTES = 256 << 20
# A call for each row costs many times what the batches do.
_MOST_ROWS_ALONE = 2048
# The metric may read only the first output, so the error of any other is held to this share.
_MOST_UNSCORED_ERROR = 0.25
# On one batch an error may be this many times what validation measured, or this share of the size.
_OUTLYING_FACTOR, _OUTLYING_SHARE = 5, 0.5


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
    """The `Validator` of a model that answers in one call."""

    def __init__(self, signature: Signature, full: Runner, findings: GateFindings) -> None:
        self.signature, self.reference = signature, signature.reference
        monitor = resolve_monitor(self.reference.builder, self.reference.objective)
        assert monitor
        self.full, self.findings = full, findings
        self.monitor, self.metric = monitor, monitor["metric"]
        self.full_metrics: Mapping[str, float] = findings.metrics.get("export", {})
        self.input_names: Sequence[str] = signature.interface.inputs
        self.batched = signature.batched
        self._structure = self.reference.outputs(signature.example())
        self._kept: dict[bytes, list[Tensor]] = {}
        self._kept_bytes = 0

    def measure(self, candidate: Runner, alone: bool = False) -> Measurement:
        reference, name, counts = self.reference, self.metric, [0, 0]
        squares = torch.zeros(len(self.signature.interface.outputs), 3, dtype=torch.float64)

        def batches() -> Iterator[Batch]:
            limit = min(self.findings.rows, _MOST_ROWS_ALONE) if alone else self.findings.rows
            for number, rows in enumerate(self._groups(alone, limit)):
                data = reference.batch(rows)
                given = tree.tensors(reference.inputs(data))
                wanted = self._full_outputs(given)
                got = self._run(candidate, given, wanted)
                changed = changed_answers(wanted[0], got[0], self._labels(data))
                counts[:] = counts[0] + int(changed.sum()), counts[1] + changed.numel()
                squares.add_(self._squares(wanted, got))
                outputs = tuple(tree.with_tensors(self._structure, each) for each in (got, wanted))
                yield Batch(number, data, _Answered(rows, (outputs[0], outputs[1])))

        settings, seed = PromoteConfig(confidence=_CONFIDENCE), reference.builder.recipe.seed
        paired = PairedPass(reference.objective, self.monitor, settings, seed, None)
        new, old = (each.compute() for each in paired.score([_Side(0), _Side(1)], batches()))
        drop, errors = _drop(old[name], new[name], self.monitor["mode"]), _errors(squares)
        interval, problem = partial(_interval, paired, drop), self._unscored_damage(errors)
        return Measurement(new, drop, counts[0] / max(counts[1], 1), interval, problem, errors)

    def timed_call(self, runner: Runner) -> Callable[[], object]:
        return partial(runner, self._typical_row)

    def check_sizes(self, candidate: Runner, measured: Measurement) -> None:
        names = self.signature.interface.outputs
        for inputs in child.with_heartbeats(self._checked_inputs()):
            try:
                wanted = self.full(given := tree.tensors(inputs))
            except Exception:  # not every size suits every model
                continue
            errors = _errors(self._squares(wanted, self._run(candidate, given, wanted)))
            for name, own, usual in zip(names, errors, measured.errors, strict=True):
                size = max(own.size, usual.size)
                if own.error > max(_OUTLYING_FACTOR * usual.error, _OUTLYING_SHARE * size):
                    raise CannotShip(f"{name} is far from the full-precision one {_case(given)}")

    @cached_property
    def _typical_row(self) -> list[Tensor]:
        """The inputs of the row of median size among the first, or of a larger one that runs."""
        rows = [tree.tensors(self.reference.inputs_of([r])) for r in self.signature.first_rows]
        rows.sort(key=lambda inputs: sum(each.numel() for each in inputs))
        try:
            self.full(median := rows[len(rows) // 2])
        except Exception:  # a row may be too short for the model until it is padded
            return tree.tensors(self.signature.longest_row(1))
        return median

    def _labels(self, data: Any) -> Tensor | None:
        with suppress(Exception):  # an objective need not have any
            if isinstance(labels := self.reference.objective.labels(data), Tensor):
                return labels
        return None

    def _squares(self, wanted: Sequence[Tensor], got: Sequence[Tensor]) -> Tensor:
        sums = torch.stack(list(map(sums_of_squares, wanted, got)))
        # The items of such an output, like a detector's boxes, need not come in the same order.
        sums[[index for index, _ in self.signature.open_outputs]] = 0
        return sums

    def _unscored_damage(self, errors: Sequence[OutputError]) -> str | None:
        for name, (error, size) in [*zip(self.signature.interface.outputs, errors, strict=True)][
            1:
        ]:
            if error > _MOST_UNSCORED_ERROR * size:
                return f"{name} is off by more than {_MOST_UNSCORED_ERROR:.0%} of its size"
        return None

    def _groups(self, alone: bool, limit: int) -> Iterator[list[Row]]:
        for rows in self.reference.groups(limit):
            yield from ([row] for row in rows) if alone else [rows]

    def _checked_inputs(self) -> Iterator[Inputs]:
        signature, reference = self.signature, self.reference
        for size in sorted(self.findings.batch_sizes):
            yield reference.inputs_of(list(islice(cycle(signature.first_rows), size)))
        for row in signature.extremes.rows():
            yield reference.inputs_of([row])
        unseen = set(self.findings.shapes)
        for rows in self._groups(True, self.findings.rows) if len(unseen) > 1 else ():
            inputs = reference.inputs_of(rows)
            if (shapes := tuple(tuple(each.shape) for each in tree.tensors(inputs))) in unseen:
                unseen.remove(shapes)
                yield inputs
            if not unseen:
                break
        named = list(signature.unvaried_named_axes().values())
        together = [[axis for axes in named for axis in axes]] if len(named) > 1 else []
        for axes in [*signature.row_sizes.varying_together(), *named, *together]:
            (index, axis), longest = axes[0], signature.longest_row(2 if signature.batched else 1)
            yield from resized(longest, axes, *signature.row_sizes.ranges[index][axis])

    def _full_outputs(self, given: list[Tensor]) -> list[Tensor]:
        """They are kept by the inputs' content, as a stream may give other rows on each pass."""
        digest = hashlib.sha256(str([each.shape for each in given]).encode())
        for each in given:
            digest.update(each.numpy().tobytes())
        if (outputs := self._kept.get(key := digest.digest())) is None:
            outputs = self.full(given)
            self._kept_bytes += sum(each.nbytes for each in outputs)
            if self._kept_bytes <= _KEPT_BYTES:
                self._kept[key] = outputs
        return outputs

    def _run(
        self, candidate: Runner, given: list[Tensor], wanted: Sequence[Tensor]
    ) -> list[Tensor]:
        case = _case(given)
        try:
            outputs = candidate(given)
        except OutOfTime:
            raise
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


def _case(given: Sequence[Tensor]) -> str:
    return "on inputs of shape " + ", ".join(str(list(each.shape)) for each in given)


def _drop(old: float, new: float, mode: str) -> float:
    """To six digits of the metric, or float32 would make a drop of `max_drop` a hair more."""
    drop = old - new if mode == "max" else new - old
    return round(drop, 6 - math.ceil(math.log10(abs(old)))) if 0 < abs(old) < math.inf else drop


def _interval(paired: PairedPass, drop: float) -> list[float] | None:
    margin = paired.result().margin
    return None if margin is None else [drop - margin, drop + margin]


def _errors(squares: Tensor) -> list[OutputError]:
    roots = (squares[:, :2] / squares[:, 2:].clamp(min=1)).sqrt()
    return [OutputError(*each) for each in roots.tolist()]
