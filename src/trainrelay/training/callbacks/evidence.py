"""Records with each checkpoint what its model answers, for the export to check."""

from dataclasses import dataclass, replace

from trainrelay.data.training import TrainingData
from trainrelay.data.validation import ValidationData
from trainrelay.evaluation.evidence import Evidence, EvidenceRecorder
from trainrelay.recipe.code.builder import Builder
from trainrelay.training.callbacks.eval_weights import EvalWeights
from trainrelay.training.callbacks.hooks import UserHooks
from trainrelay.training.loop import Callback, Loop
from trainrelay.training.preflight.probe import open_samples


def build_recorder(
    builder: Builder, loop: Loop, weights: EvalWeights, data: ValidationData | TrainingData
) -> EvidenceRecorder:
    """Without `data.val` it takes training rows, and reads them as the gate will."""
    recipe, objective, strategy = builder.recipe, loop.objective, loop.strategy
    if isinstance(data, ValidationData):
        return EvidenceRecorder(recipe, data, objective, weights.model, strategy)
    with open_samples(builder, "train", data.samples.collate) as samples:
        rows = samples and replace(samples, purpose="load validation", rebuilt=data.samples.rebuilt)
        batches = ValidationData(rows, recipe.val_batch_size) if rows else None
        return EvidenceRecorder(recipe, batches, objective, weights.model, strategy)


@dataclass
class EvidenceCallback(Callback):
    loop: Loop
    recorder: EvidenceRecorder
    weights: EvalWeights
    hooks: UserHooks
    _as_validated: tuple[int, Evidence | None] = (-1, None)

    def after_validation(self) -> None:
        """A hook that runs later in this step may change the model, and so void the metrics."""
        state = self.loop.state
        if self.hooks.has("after_validation") or (state.stopping and self.hooks.has("on_end")):
            self._as_validated = state.step, self._record()

    def for_checkpoint(self) -> Evidence | None:
        found, (step, validated) = self._record(), self._as_validated
        if found and validated and step == self.loop.state.step:
            found["changed_after_validation"] = found["outputs"] != validated["outputs"]
        return found

    def _record(self) -> Evidence | None:
        with self.weights.applied() as model:
            return self.recorder.record(model)
