"""The gate: runs a file beside the model, and raises `CannotShip` at the first difference."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from trainrelay import tree
from trainrelay.evaluation.scores import Batch, Predictor, Scores, score_predictors
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.formats.base import Runner
from trainrelay.export.gate import compare
from trainrelay.export.gate.frozen_branches import ValueReads, untested_site
from trainrelay.export.gate.judge import BatchVerdict, Judge
from trainrelay.export.gate.op_watcher import CallSite
from trainrelay.export.gate.resize import resized
from trainrelay.export.plots import Plot, create_plots
from trainrelay.export.reference_model import Inputs, ReferenceModel, Row, Watcher
from trainrelay.export.signature.data_stats import Axis, Shapes
from trainrelay.export.signature.interface import non_tensors
from trainrelay.export.signature.signature import UNBATCHED_ADVICE

_BATCH_SIZES = (1, 2, 3, 7)
# A batch larger than any that validation uses is tried too, if its inputs stay under this.
_LARGE_BATCH_BYTES = 8 << 20
_ROWS_WITHOUT_VALIDATION = 1024
_ALLOW_FROZEN = "If no real input can be like that, set export.allow_frozen: true"


class NewDynamicAxis(Exception):
    """A later row varies along an axis that the file has fixed, so it must be exported again."""


@dataclass
class GateFindings:
    errors: dict[str, float]
    """The largest error of each output."""
    rows: int = 0
    capped: bool = False
    batch_sizes: set[int] = field(default_factory=set)
    shapes: set[Shapes] = field(default_factory=set)
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The smallest and the largest size at which each dynamic axis was right."""
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    plots: dict[str, Plot] = field(default_factory=dict)
    """Of the file's outputs."""
    latency_ms: dict[str, float] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    excuses: Counter[str] = field(default_factory=Counter)


def check_metrics(
    reference: ReferenceModel,
    expected: Mapping[str, float],
    actual: Mapping[str, float],
    tolerance: float,
) -> None:
    metrics = reference.objective.metrics()
    monitored = reference.builder.recipe.monitor.metric or next(iter(metrics), None)
    for name, value in expected.items():
        if name != monitored and getattr(metrics.get(name), "jumps_with_rounding", False):
            continue
        if not compare.metrics_agree(value, actual[name], tolerance):
            raise CannotShip(
                f"its {name} is {actual[name]:.6g}, and PyTorch's is {value:.6g}",
                "The outputs agree within the tolerance, so the metric hangs on differences "
                "as small as rounding; look for ties or a large offset in the outputs",
            )


def groups_to_check(reference: ReferenceModel, findings: GateFindings) -> Iterator[list[Row]]:
    """The batches up to `export.max_rows`. `findings` counts each once it has been checked."""
    validated = reference.builder.recipe.data.val is not None
    limit = reference.settings.max_rows or (None if validated else _ROWS_WITHOUT_VALIDATION)
    for group in reference.groups(limit and limit + 1):
        if limit and group[-1].number == limit:
            findings.capped = bool(group.pop())
        if group:
            yield group
            findings.rows += len(group)


@dataclass
class _ComparedOutputs(Predictor):
    """Scores one side of the batches that the gate has compared: 0 is the model, and 1 the file."""

    side: int
    gate: "Gate"
    plots: dict[str, Plot]
    failed: bool = False

    def predict(self, batch: Batch) -> Any:
        return batch.shared[self.side]

    def score(self, batch: Batch, scores: Scores) -> None:
        try:
            if not self.failed:
                for plot in self.plots.values():
                    plot.update(self.predict(batch), batch.data)
                super().score(batch, scores)
        except Exception as error:
            if self.gate.reference.settings.prepare is None:
                raise
            self.failed, name = True, type(error).__name__
            self.gate.findings.notes.add(f"the objective cannot score the prepared model ({name})")


class Gate:
    """`runners` are ways to run one file. The first sees every row, and all of them the samples."""

    def __init__(
        self, judge: Judge, runners: Sequence[Runner], frozen_sites: Collection[CallSite]
    ) -> None:
        self.judge, self.runners, self.frozen_sites = judge, runners, frozen_sites
        self.signature, self.reference = judge.signature, judge.reference
        self.tolerance = judge.tolerance
        self.findings = GateFindings(dict.fromkeys(self.signature.interface.outputs, 0.0))
        self._axes, self._example = self.signature.input_axes(), self.signature.example()
        self._reads = ValueReads()
        self._watcher: Watcher = self._reads if frozen_sites else nullcontext
        self._model_errors: dict[int, str] = {}

    def check(self) -> None:
        signature = self.signature
        sizes = _BATCH_SIZES if signature.batched else (1,)
        for size in sizes:
            self._compare_sample(signature.first_rows, size)
        self._compare_all_rows()
        extremes = signature.extremes.rows()
        for size in sizes:
            for start in range(0, len(extremes), size):
                self._compare_sample(extremes[start:] + extremes[:start], size)
        if size := min(set(sizes) - self.findings.batch_sizes, default=0):
            problem = f"the PyTorch model fails on a batch of {size}: {self._model_errors[size]}"
            advice = UNBATCHED_ADVICE if size > 1 else "Look for squeeze() with no axis"
            raise CannotShip(problem, advice)
        large = 2 * self.reference.data.batch_size + 1
        example_bytes = sum(each.nbytes for each in tree.tensors(self._example))
        if signature.batched and large * example_bytes <= 2 * _LARGE_BATCH_BYTES:
            self._compare_sample(signature.first_rows, large)
        sites = self.frozen_sites
        if sites and (site := untested_site(self.reference, self._example, sites, self._reads)):
            self._refuse_unless_allowed(
                f"the trace froze a value that {site} reads from the input, and no validation row "
                "shows what another value would do",
                "Write that line with tensor operations, such as torch.where or torch.cond",
            )
        self._check_named_axes()
        self._check_sizes_beyond_the_data()

    def _compare_all_rows(self) -> None:
        validated = self.reference.builder.recipe.data.val is not None
        objective = self.reference.objective
        plots = create_plots(objective) if validated else {}
        sides = [_ComparedOutputs(n, self, plots if n else {}) for n in (0, 1) if validated]
        scores = score_predictors(sides, self._compared_batches(), objective)
        if not sides or any(side.failed for side in sides):
            return
        expected, actual = (each.compute() for each in scores)
        self.findings.metrics = {"pytorch": expected, "export": actual}
        self.findings.plots = plots
        check_metrics(self.reference, expected, actual, self.tolerance)

    def _compared_batches(self) -> Iterator[Batch]:
        reference, findings = self.reference, self.findings
        for number, group in enumerate(groups_to_check(reference, findings)):
            shapes = [self.signature.observe_row(row) for row in group]
            batch = reference.batch(group)
            inputs = reference.inputs(batch)
            expected = reference.outputs(inputs, self._watcher)
            yield Batch(number, batch, self._compare(inputs, expected, group, self.runners[:1]))
            for row, own in zip(group, shapes, strict=True):
                # A frozen branch may be taken by one row alone, and by no batch that it is in.
                if len(group) > 1 and (own not in findings.shapes or self.frozen_sites):
                    self._compare_rows([row], self.runners[:1])
                findings.shapes.add(own)

    def _compare_sample(self, rows: list[Row], size: int) -> None:
        self._compare_rows(list(itertools.islice(itertools.cycle(rows), size)), self.runners)

    def _compare_rows(self, rows: list[Row], runners: Sequence[Runner]) -> None:
        try:
            inputs = self.reference.inputs_of(rows)
            expected = self.reference.outputs(inputs, self._watcher)
        except Exception as error:  # a row may be too short for the model until it is padded
            self._model_errors[len(rows)] = last_line(error)
            return
        self._compare(inputs, expected, rows, runners)

    def _refuse_unless_allowed(self, problem: str, advice: str, inputs: Any = None) -> None:
        if not self.reference.settings.allow_frozen:
            raise CannotShip(problem, f"{advice}. {_ALLOW_FROZEN}", inputs)
        self.findings.notes.add(f"{problem}; export.allow_frozen lets it through")

    def _check_named_axes(self) -> None:
        """An axis that the recipe calls dynamic, and the data does not vary, is varied here."""
        fixed = self.signature.unvaried_named_axes()
        trials = [[name] for name in fixed] + ([list(fixed)] if len(fixed) > 1 else [])
        untried = set(fixed)
        for names in trials:
            for inputs, expected in self._resized([axis for name in names for axis in fixed[name]]):
                self._compare(inputs, expected, [], self.runners)
                untried -= set(names)
        if untried:
            raise CannotShip(
                f"the PyTorch model runs at no other size of {', '.join(sorted(untried))}",
                "Remove the axis from export.dynamic, or give axes that vary together one name",
            )

    def _check_sizes_beyond_the_data(self) -> None:
        """An exporter drops a branch on a size, and the data may stay on one side of it."""
        for axes in self.signature.row_sizes.varying_together():
            for inputs, expected in self._resized(axes):
                errors = dict(self.findings.errors)
                try:
                    self._compare(inputs, expected, [], self.runners[:1])
                except CannotShip as refusal:
                    problem = f"{refusal.problem}, a size that the data does not have"
                    if refusal.inputs:
                        self._refuse_unless_allowed(problem, refusal.advice, refusal.inputs)
                    else:  # a file that raises an error gives no wrong answer
                        self.findings.notes.add(f"the file {problem}")
                    self.findings.errors = errors

    def _resized(self, axes: Sequence[Axis]) -> Iterator[tuple[Inputs, Any]]:
        """Inputs of other sizes on `axes`, each with the model's outputs."""
        signature, (index, axis) = self.signature, axes[0]
        longest = signature.longest_row(2 if signature.batched else 1)
        for inputs in resized(longest, axes, *signature.row_sizes.ranges[index][axis]):
            try:
                expected = self.reference.outputs(inputs)
            except Exception:  # not every size suits every model
                continue
            if expected is not None:
                yield inputs, expected

    def _compare(
        self, inputs: Inputs, expected: Any, rows: Sequence[Row], runners: Sequence[Runner]
    ) -> tuple[Any, Any]:
        """Check one batch. Returns the model's outputs, and the file's in the same structure."""
        signature, findings = self.signature, self.findings
        wanted, given = tree.tensors(expected), tree.tensors(inputs)
        if rows:
            signature.observe_batch(given)
        if signature.input_axes() != self._axes:
            raise NewDynamicAxis
        signature.output_sizes.update(wanted)
        for number, runner in enumerate(runners):
            case = "inputs of shape " + ", ".join(str(list(each.shape)) for each in given)
            case += " without graph optimisation" if number else ""
            try:
                actual = runner(given)
            except Exception as error:
                advice = "Look for len(), int() or .item() of a size"
                advice += f". {UNBATCHED_ADVICE}" if len(rows) > 1 else ""
                raise CannotShip(f"fails on {case}: {last_line(error)}", advice) from error
            if len(actual) != len(wanted):
                problem = f"gives {len(actual)} outputs, not {len(wanted)}, on {case}"
                raise CannotShip(problem, "Return the same tensors for every input", inputs)
            verdict = self.judge.verdict(inputs, expected, actual)
            for name, found in zip(signature.interface.outputs, verdict.differences, strict=True):
                findings.errors[name] = max(findings.errors[name], found.error)
            if verdict.wrong is not None:
                raise self._refusal(verdict, verdict.wrong, inputs, rows, case)
            findings.excuses.update([verdict.excuse] if verdict.excuse else [])
        findings.batch_sizes |= {len(rows)} - {0}
        for tensor, axes in zip(given, self._axes, strict=True):
            for axis, name in axes.items():
                sizes = (tensor.shape[axis], *findings.sizes.get(name, ()))
                findings.sizes[name] = min(sizes), max(sizes)
        return verdict.expected, tree.with_tensors(expected, actual)

    def _refusal(
        self, verdict: BatchVerdict, index: int, inputs: Inputs, rows: Sequence[Row], case: str
    ) -> CannotShip:
        found, name = verdict.differences[index], self.signature.interface.outputs[index]
        by_row = found.row is not None and self.signature.batch_axis(index) is not None
        row = rows[(found.row or 0) % len(rows)] if len(rows) == 1 or (rows and by_row) else None
        size = f", an error of {found.error:.2g} of its scale where {self.tolerance:g} is allowed"
        advice = "Write the operation where they first diverge in another way"
        if non_tensors(inputs) != non_tensors(self._example):
            advice = "An input that is no tensor is fixed in the file, and yours vary; pass tensors"
        elif found.error < compare.ROUNDING_CAP:
            advice += ", or raise export.tolerance"
        return CannotShip(
            f"{name} {found.detail}{size if math.isfinite(found.error) else ''}, "
            f"{f'in row {row.number} of the data, ' if row else ''}on {case}",
            advice,
            inputs,
        )
