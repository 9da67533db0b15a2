"""Whether the model that is rebuilt from a checkpoint is the one that was trained.

The gate compares a file with the rebuilt model, so without this the two could be wrong together.
"""

import copy
import logging
import math
from typing import Any

import torch
from torch import nn

from trainrelay import tree
from trainrelay.artifact.schema import Metrics
from trainrelay.checkpoint.format.manifest import finite
from trainrelay.evaluation import evidence as recorded
from trainrelay.evaluation.evaluator import Evaluator, InferenceStrategy
from trainrelay.evaluation.evidence import Evidence, run_in_eval_mode, summarize_outputs
from trainrelay.export.errors import CannotShip
from trainrelay.export.gate import compare
from trainrelay.export.reference_model import ReferenceModel, nudged_outputs
from trainrelay.reproducibility.preserve import preserved

log = logging.getLogger(__name__)

OutputSummaries = list[dict[str, Any]]

# Another device or batch size moves a metric by less than this.
_DRIFT = 0.01


class RebuiltModelCheck:
    """Call `before_prepare` and then `after_prepare`."""

    def __init__(self, evidence: Evidence | None) -> None:
        self.evidence = evidence
        self.matches = False
        """Whether the evidence shows that training's metrics hold for the rebuilt model."""
        self._metrics: dict[str, float] | None = None
        """The rebuilt model's own, where they are needed and the gate will not measure them."""
        self._inputs: Any = None
        self._refusal: CannotShip | None = None

    def before_prepare(self, reference: ReferenceModel) -> None:
        model, recipe = reference.model, reference.builder.recipe
        built_on = recorded.device_of(model)
        model.to(reference.device)
        if evidence := self.evidence:
            data, rows, cpu = reference.data, evidence["rows"], torch.device("cpu")
            self._inputs, digest = recorded.load_first_inputs(data, rows, reference.objective, cpu)
            if digest == evidence["inputs"]:
                self._compare(reference, evidence)
        undecided = not (self.matches or self._refusal)
        # With either setting, the gate's own pass gives no metrics of this model on all the rows.
        if undecided and recipe.data.val and (recipe.export.prepare or recipe.export.max_rows):
            self._score(reference)
        model.to(built_on)

    def after_prepare(self, reference: ReferenceModel) -> None:
        """`export.prepare` may restore what the checkpoint lacks."""
        if (refusal := self._refusal) is None:
            return
        if reference.settings.prepare and self.evidence:
            self._compare(reference, self.evidence)
        if self._refusal:
            raise refusal

    def own_metrics(
        self, reference: ReferenceModel, trained: Metrics, measured: Metrics
    ) -> Metrics | None:
        """The rebuilt model's metrics, or None if those of training are known to hold for it."""
        holds = self.matches and (reference.settings.prepare or not _drifts(trained, measured))
        if holds or reference.builder.recipe.data.val is None:
            return None
        return measured if self._metrics is None else finite(self._metrics)

    def _compare(self, reference: ReferenceModel, evidence: Evidence) -> None:
        model, seed = reference.model, reference.builder.recipe.seed
        try:
            outputs, rounding = run_in_eval_mode(model, self._inputs, seed)
        except Exception as error:  # It may run here only once export.prepare has changed it.
            log.debug("the rebuilt model fails on the evidence's rows: %r", error)
            return
        own, rounding = summarize_outputs(outputs), max(rounding, evidence["rounding"])
        found = _difference(evidence["outputs"], own)
        is_coarse = rounding > compare.FP32_TOLERANCE
        if found.error <= (compare.FP16_TOLERANCE if is_coarse else compare.FP32_TOLERANCE):
            self.matches, self._refusal = not evidence.get("changed_after_validation"), None
        elif not (is_coarse and found.error <= compare.ROUNDING_CAP):
            # The noise is how far another seed, or weights off by rounding, move the outputs.
            share = rounding if is_coarse else 100 * rounding
            others = [summarize_outputs(run_in_eval_mode(model, self._inputs, seed + 1)[0])]
            with preserved(model):
                nudged = nudged_outputs(model, self._inputs, (share / 10, share, share))
                others += [summarize_outputs(tree.tensors(each)) for each in nudged]
            noise = max(_difference(own, each).error for each in others)
            if found.error > compare.ROUNDING_FACTOR * noise:
                self._refusal = _refusal(found, evidence)

    def _score(self, reference: ReferenceModel) -> None:
        model, recipe, data = reference.model, reference.builder.recipe, reference.data
        objective, device = reference.objective, reference.device
        if isinstance(objective, nn.Module):
            objective = copy.deepcopy(objective).to(device)
        try:
            with preserved(model):
                evaluator = Evaluator(recipe, data, objective, InferenceStrategy(device))
                self._metrics = evaluator.evaluate(model)
        except Exception as error:
            if recipe.export.prepare is None:
                raise
            log.debug("the rebuilt model cannot be scored before export.prepare: %r", error)


def drift_notes(trained: Metrics, measured: Metrics, own: Metrics | None) -> list[str]:
    """What the report says if the metrics here are not those of training."""
    if own is None:
        cause = "export.prepare alters it, or the data has changed"
        return [f"PyTorch's {drift}: {cause}" for drift in _drifts(trained, measured)]
    drifts = ", and its ".join(_drifts(trained, own))
    cause = "the code or the data has changed, or the checkpoint lacks some state"
    note = f"the rebuilt model's {drifts}, so its own metrics are reported: {cause}"
    return [note] if drifts else []


def _drifts(trained: Metrics, now: Metrics) -> list[str]:
    numbers = {name: math.nan if value is None else value for name, value in now.items()}
    return [
        f"{name} is {value:.4g} here and was {before:.4g} in training"
        for name, value in numbers.items()
        if (before := trained.get(name)) is not None
        and not compare.metrics_agree(before, value, _DRIFT)
    ]


def _difference(expected: OutputSummaries, actual: OutputSummaries) -> compare.Difference:
    shapes = [[each["shape"] for each in side] for side in (expected, actual)]
    if shapes[0] != shapes[1]:
        detail = f"its outputs have the shapes {shapes[1]}, and had {shapes[0]} in training"
        return compare.Difference(math.inf, None, detail)
    errors = [
        compare.difference(recorded.summary_values(then), recorded.summary_values(now)).error
        for then, now in zip(expected, actual, strict=True)
    ]
    worst = max(errors)
    size = f"by {worst:.2g} of its scale" if math.isfinite(worst) else "in what is finite"
    which = f"output {errors.index(worst)}" if errors[1:] else "output"
    return compare.Difference(worst, None, f"its {which} differs from training's {size}")


def _refusal(found: compare.Difference, evidence: Evidence) -> CannotShip:
    places = "a plain attribute, a global variable, a file or an unseeded generator"
    cause = f"The model depends on something that no checkpoint holds, such as {places}"
    if names := ", ".join(evidence["changed"]):
        cause = f"Training changed {names}, which no checkpoint holds"
    return CannotShip(
        "the model that is rebuilt from the checkpoint is not the one that was trained: on the "
        f"first {evidence['rows']} rows {found.detail}",
        f"{cause}. Keep such state in a buffer (register_buffer) or in get_extra_state and train "
        "again; or set it in the model's code or in export.prepare, and resume",
    )
