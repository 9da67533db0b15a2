"""The proof of a processor that drives the model itself, with `predict(run, rows)`."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from trainrelay.artifact.processor_runtime import Arrays, Prediction, RawRow
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.processor.differences import prediction_difference
from trainrelay.export.processor.proof import INDEPENDENT, ROWS_ALONE, ProcessorProof, RawRowProof
from trainrelay.export.reference_model import Row

# How far the outputs are moved to see whether a prediction lies on a tie, as shares of the
# tolerance.
_NUDGES = (0.01, 0.03, 0.1, 0.3)


class Call(NamedTuple):
    inputs: Arrays
    outputs: Arrays


class DrivenModel:
    """Answers a processor's calls with `run`."""

    def __init__(
        self, proof: RawRowProof, run: Callable[[Arrays], Arrays], tolerance: float
    ) -> None:
        self.proof, self.run, self.tolerance = proof, run, tolerance

    def predict(
        self, rows: list[RawRow], first: int, change: Callable[[Any], Any] = lambda output: output
    ) -> tuple[list[Prediction], list[Call]]:
        """The processor gets each output after `change`."""
        calls: list[Call] = []

        def run(inputs: Arrays) -> Arrays:
            try:
                calls.append(Call(inputs, self.run(inputs)))
            except CannotShip:
                raise
            except Exception as error:
                problem = f"the model fails on call {len(calls) + 1} of predict: {last_line(error)}"
                raise CannotShip(problem, "Mend that in the processor") from error
            return list(map(change, calls[-1].outputs))

        proof = self.proof
        predict = proof.processor.predict
        return proof.call("predict", rows, first, predict, run, rows, proof.signature), calls

    def check_alone(self, number: int, row: RawRow, in_batch: Prediction) -> None:
        """A row's prediction must be the same without the rest of its batch."""
        [alone], _ = self.predict([row], number)
        if not (found := prediction_difference(in_batch, alone, self.tolerance)):
            return
        for (seed, share), sign in product(enumerate(_NUDGES), (1, -1)):
            nudge = _nudging(np.random.default_rng(seed), sign * share * self.tolerance)
            [nudged], _ = self.predict([row], number, nudge)
            if not prediction_difference(in_batch, nudged, self.tolerance):
                return
        problem = f"row {number} depends on the others in its batch: with them and alone, {found}"
        raise CannotShip(problem, f"{INDEPENDENT}. Seed whatever is drawn at random, by row")


class DrivingProof(ProcessorProof):
    """For a row alone, the first call of `run` must have the data set's own tensors."""

    def check(self, group: list[Row], rows: list[RawRow]) -> None:
        first, model = group[0].number, DrivenModel(self, self._run, self.judge.tolerance)
        for sample, row in zip(group, rows, strict=True):
            self.check_inputs([sample], [row])
        predictions, calls = model.predict(rows, first)
        for place in range(len(rows)) if len(rows) > 1 else ():
            if first + place < ROWS_ALONE or place == 0:
                model.check_alone(first + place, rows[place], predictions[place])
        if self.labels:
            # Made-up outputs can answer its calls only if each call is for the whole batch.
            shapes = {tuple(each.shape for each in call.outputs) for call in calls}
            self.labels.check(
                first, rows, calls[0].outputs if len(shapes) == 1 else [], predictions
            )
        self.note_fields(predictions)

    def check_quickly(self, group: list[Row], rows: list[RawRow]) -> int:
        check = super().check_quickly
        return sum(check([sample], [row]) for sample, row in zip(group, rows, strict=True))

    def _predictions(self, outputs: Arrays, rows: list[RawRow]) -> list[Prediction]:
        return self.processor.predict(lambda inputs: outputs, rows, self.signature)


def _nudging(random: np.random.Generator, share: float) -> Callable[[Any], Any]:
    def nudge(output: Any) -> Any:
        if output.dtype.kind != "f":
            return output
        return (output * (1 + share * random.uniform(-1, 1, output.shape))).astype(output.dtype)

    return nudge
