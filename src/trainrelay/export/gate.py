"""The gate: runs a file beside the model, and raises `Unservable` at the first difference."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainrelay import tree
from trainrelay.export import compare, frozen
from trainrelay.export.runtime import Runner
from trainrelay.export.served import Inputs, Unservable, unwatched
from trainrelay.export.signature import ONLY_ONE, Signature
from trainrelay.export.survey import Row, Shapes, shapes_of
from trainrelay.export.watching import Site
from trainrelay.training.evaluation import Scores

_SIZES = (1, 2, 3, 7)
# A batch larger than any that validation uses is tried too, if its inputs stay under this.
_LARGE_BATCH_BYTES = 8 << 20
# An ill-conditioned model's own rounding excuses an error of this many times its size, up to a cap.
_ROUNDING_FACTOR, _ROUNDING_CAP = 10, 0.05
_ROWS_WITHOUT_VALIDATION = 1024


class MoreAxes(Exception):
    """A later row varies along an axis that the file has fixed, so it must be exported again."""


@dataclass
class Findings:
    errors: dict[str, float]
    """The largest of each output."""
    rows: int = 0
    capped: bool = False
    batch_sizes: set[int] = field(default_factory=set)
    shapes: set[Shapes] = field(default_factory=set)
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)


class Gate:
    """`runners` are ways to run one file. The first sees every row, and all of them the samples."""

    def __init__(
        self,
        signature: Signature,
        runners: Sequence[Runner],
        tolerance: float,
        frozen_sites: Collection[Site] = (),
    ) -> None:
        self.signature, self.subject = signature, signature.subject
        self.runners, self.tolerance, self.frozen_sites = runners, tolerance, frozen_sites
        self.findings = Findings(dict.fromkeys(signature.served.outputs, 0.0))
        self._axes, self._example = signature.input_axes(), signature.example()
        self._reads = frozen.Reads()

    def check(self) -> None:
        sizes = _SIZES if self.signature.batched else (1,)
        for size in sizes:
            self._sample(self._some(self.signature.rows, size))
        self._pass_over_rows()
        extremes = self.signature.extremes.rows()
        for size in sizes:
            for start in range(0, len(extremes), size):
                self._sample(self._some(extremes[start:] + extremes[:start], size))
        large = 2 * self.subject.data.size + 1
        example_bytes = sum(each.nbytes for each in tree.tensors(self._example))
        if self.signature.batched and large * example_bytes <= 2 * _LARGE_BATCH_BYTES:
            self._sample(self._some(self.signature.rows, large), optional=True)
        self._try_named_axes()
        self._check_frozen()

    def _pass_over_rows(self) -> None:
        subject, findings = self.subject, self.findings
        validated = subject.builder.recipe.data.val is not None
        limit = subject.settings.max_rows or (None if validated else _ROWS_WITHOUT_VALIDATION)
        scores = [Scores(subject.objective, torch.device("cpu")) for _ in range(2 * validated)]
        for group in subject.groups(limit and limit + 1):
            if limit and group[-1].number == limit:
                findings.capped = bool(group.pop())
            if not group:
                break
            alone = [self.signature.see(row) for row in group]
            batch = subject.batch(group)
            outputs = self._compare(subject.inputs(batch), group, self.runners[:1])
            scores = self._scored(scores, outputs, batch)
            for row, inputs in zip(group, alone, strict=True):
                shapes = shapes_of(tree.tensors(inputs))
                # A frozen branch may be taken by one row alone, and by no batch that it is in.
                if len(group) > 1 and (shapes not in findings.shapes or self.frozen_sites):
                    self._compare(inputs, [row], self.runners[:1])
                findings.shapes.add(shapes)
            findings.rows += len(group)
        if scores:
            self._compare_metrics(*(each.compute() for each in scores))

    def _scored(self, scores: list[Scores], outputs: tuple[Any, Any], batch: Any) -> list[Scores]:
        try:
            for each, output in zip(scores, outputs, strict=False):
                each.add(output, batch)
        except Exception as error:
            if self.subject.settings.prepare is None:
                raise
            problem = type(error).__name__
            self.findings.notes.add(f"the objective cannot score the prepared model ({problem})")
            return []
        return scores

    def _compare_metrics(self, expected: dict[str, float], actual: dict[str, float]) -> None:
        self.findings.metrics = {"pytorch": expected, "export": actual}
        for name, value in expected.items():
            if not compare.metrics_agree(value, actual[name], self.tolerance):
                raise Unservable(
                    f"its {name} is {actual[name]:.6g}, and PyTorch's is {value:.6g}",
                    "The outputs agree within the tolerance, so the metric hangs on differences "
                    "as small as rounding; look for ties or a large offset in the outputs",
                )

    def _sample(self, rows: list[Row], optional: bool = False) -> None:
        try:
            inputs = self.subject.inputs_of(rows)
            expected = self.subject.outputs(inputs)
        except Exception as error:
            if optional:
                return
            problem = f"the PyTorch model fails on a batch of {len(rows)}: {error}"
            raise Unservable(problem, ONLY_ONE if len(rows) > 1 else "") from error
        self._compare(inputs, rows, self.runners, expected=expected)

    def _try_named_axes(self) -> None:
        """An axis that the recipe calls dynamic, and the data does not vary, is varied here."""
        axes: dict[str, list[tuple[int, int]]] = {}
        for index, named in enumerate(self.signature.named):
            for axis, name in named.items():
                axes.setdefault(name, []).append((index, axis))
        fixed = {
            n: a for n, a in axes.items() if not all(self.signature.varies_in_data(*p) for p in a)
        }
        trials = [[name] for name in fixed] + ([list(fixed)] if len(fixed) > 1 else [])
        untried = set(fixed)
        for names in trials:
            for inputs in _resized(self._example, [pair for name in names for pair in fixed[name]]):
                try:
                    expected = self.subject.outputs(inputs)
                except Exception:  # not every size suits every model
                    continue
                self._compare(inputs, [], self.runners, expected=expected)
                untried -= set(names)
        if untried:
            raise Unservable(
                f"the PyTorch model runs at no other size of {', '.join(sorted(untried))}",
                "Remove the axis from export.dynamic, or give axes that vary together one name",
            )

    def _check_frozen(self) -> None:
        sites = self.frozen_sites
        site = sites and frozen.untested_site(self.subject, self._example, sites, self._reads)
        if not site:
            return
        problem = f"the trace froze a value that {site} reads from the input"
        if not self.subject.settings.allow_frozen:
            raise Unservable(
                f"{problem}, and no validation row shows what another value would do",
                "Write that line with tensor operations, such as torch.where or torch.cond. If no "
                "real input can change the value, set export.allow_frozen: true",
            )
        self.findings.notes.add(f"{problem}; export.allow_frozen lets it through")

    def _compare(
        self, inputs: Inputs, rows: Sequence[Row], runners: Sequence[Runner], expected: Any = None
    ) -> tuple[Any, Any]:
        """The model's outputs, and the file's in the same structure."""
        if rows:
            self.signature.see_batch(inputs)
            self.findings.batch_sizes.add(len(rows))
        if self.signature.input_axes() != self._axes:
            raise MoreAxes
        if expected is None:
            expected = self.subject.outputs(inputs, self._reads if self.frozen_sites else unwatched)
        wanted, given = tree.tensors(expected), tree.tensors(inputs)
        self.signature.output_sizes.see(wanted)
        for number, runner in enumerate(runners):
            case = "inputs of shape " + ", ".join(str(list(each.shape)) for each in given)
            case += " without graph optimisation" if number else ""
            try:
                actual = runner(given)
            except Exception as error:
                advice = "Look for len(), int() or .item() of a size. " + ONLY_ONE
                raise Unservable(f"fails on {case}: {last_line(error)}", advice) from error
            if len(actual) != len(wanted):
                raise Unservable(f"gives {len(actual)} outputs, not {len(wanted)}, on {case}")
            for index in range(len(wanted)):
                self._compare_output(index, wanted[index], actual[index], inputs, rows, case)
        return expected, tree.with_tensors(expected, actual)

    def _compare_output(
        self, index: int, want: Tensor, got: Tensor, inputs: Inputs, rows: Sequence[Row], case: str
    ) -> None:
        signature, name = self.signature, self.signature.served.outputs[index]
        axis, typical = signature.batch_axis(index), signature.typical[index]
        found = compare.difference(as_array(want), as_array(got), axis, typical)
        self.findings.errors[name] = max(self.findings.errors[name], found.error)
        if found.error <= self.tolerance:
            return
        if found.error <= _ROUNDING_CAP and want.is_floating_point():
            exact = self.subject.exact_outputs(inputs)
            own = exact and compare.difference(
                as_array(want), as_array(exact[index].to(want.dtype)), axis, typical
            )
            if own and found.error <= _ROUNDING_FACTOR * own.error <= _ROUNDING_FACTOR:
                self.findings.notes.add(f"{name} differs as much as PyTorch's own rounding does")
                return
        row = rows[found.row] if rows and found.row is not None and axis is not None else None
        row = rows[0] if len(rows) == 1 else row
        size = f", an error of {found.error:.2g} of its scale where {self.tolerance:g} is allowed"
        raise Unservable(
            f"{name} {found.detail}{size if math.isfinite(found.error) else ''}, "
            f"{f'in row {row.number} of the data, ' if row else ''}on {case}",
            "Write the operation where they first diverge in another way"
            + (", or raise export.tolerance" if found.error < _ROUNDING_CAP else ""),
            inputs,
        )

    @staticmethod
    def _some(rows: list[Row], count: int) -> list[Row]:
        return list(itertools.islice(itertools.cycle(rows), count))


def as_array(tensor: Tensor) -> compare.Array:
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def last_line(error: BaseException) -> str:
    """The line that names the cause: TorchScript and the exporters put a traceback before it."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    ends_with_cause = any(line.startswith("Traceback") for line in lines)
    return f"{type(error).__name__}: {lines[-1 if ends_with_cause else 0] if lines else ''}"[:400]


def _resized(inputs: Inputs, axes: list[tuple[int, int]]) -> Iterator[Inputs]:
    """`inputs` with the given axes cut shorter, and repeated to be longer."""
    for times, plus in ((0.5, 0), (1, -1), (1, 1), (1.5, 0), (2, 0)):
        tensors = tree.tensors(inputs)
        for index, axis in axes:
            size = tensors[index].shape[axis]
            places = torch.arange(max(1, int(size * times) + plus)) % size
            tensors[index] = tensors[index].index_select(axis, places)
        if shapes_of(tensors) != shapes_of(tree.tensors(inputs)):
            yield tree.with_tensors(inputs, tensors)
