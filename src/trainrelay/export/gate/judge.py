"""Whether a file's answer to one batch is right: PyTorch's, or as near as rounding allows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trainrelay import tree
from trainrelay.export.gate import compare
from trainrelay.export.gate.compare import ROUNDING_CAP, ROUNDING_FACTOR, Difference
from trainrelay.export.reference_model import Inputs, nudged_outputs, to_numpy
from trainrelay.export.signature.signature import Signature

# How far the weights are moved, as shares of the tolerance. At the default tolerance, that is
# from 3 units in the last place to 100.
NUDGES = (0.003, 0.01, 0.01, 0.03, 0.03, 0.03, 0.1, 0.1)


class BatchVerdict(NamedTuple):
    differences: list[Difference]
    """One for each output."""
    expected: Any
    """The PyTorch outputs that the file's were measured against."""
    excuse: str | None = None
    wrong: int | None = None
    """The first output that nothing excuses."""


class Judge:
    def __init__(self, signature: Signature, tolerance: float) -> None:
        self.signature, self.reference, self.tolerance = signature, signature.reference, tolerance
        rows, size = signature.first_rows, self.reference.data.batch_size
        groups = [rows[start : start + size] for start in range(0, len(rows), size)][:8]
        passes = [tree.tensors(self.reference.outputs(self.reference.inputs_of(g))) for g in groups]
        self.typical_scales = [
            compare.typical_scale(
                [to_numpy(each[index]) for each in passes if index < len(each)],
                signature.batch_axis(index),
            )
            for index in range(len(signature.interface.outputs))
        ]

    def verdict(self, inputs: Inputs, expected: Any, actual: Sequence[Tensor]) -> BatchVerdict:
        wanted = tree.tensors(expected)
        found = self._differences(wanted, actual)
        wrong = {i: each.error for i, each in enumerate(found) if each.error > self.tolerance}
        if not wrong:
            return BatchVerdict(found, expected)
        if self._is_own_rounding(inputs, wanted, wrong):
            return BatchVerdict(found, expected, "differ as much as PyTorch's own rounding does")
        if differences := self._match_up_to_ties(wanted, actual):
            return BatchVerdict(differences, expected, "list items of equal score in another order")
        # A threshold or an argmax turns rounding into a large difference. The answer is still right
        # if PyTorch gives it with weights that differ by no more than rounding. The inputs stay as
        # they are, or a frozen test for one exact value would be excused too.
        shares = [self.tolerance * share for share in NUDGES]
        for nudged in nudged_outputs(self.reference.model_on_device, inputs, shares):
            if differences := self._match_up_to_ties(tree.tensors(nudged), actual):
                return BatchVerdict(differences, nudged, "lie on a tie, where rounding decides")
        return BatchVerdict(found, expected, wrong=min(wrong))

    def _differences(self, wanted: Sequence[Tensor], actual: Sequence[Tensor]) -> list[Difference]:
        batch_axis, scales = self.signature.batch_axis, self.typical_scales
        return [
            compare.difference(to_numpy(want), to_numpy(got), batch_axis(index), scales[index])
            for index, (want, got) in enumerate(zip(wanted, actual, strict=True))
        ]

    def _is_own_rounding(
        self, inputs: Inputs, wanted: list[Tensor], errors: dict[int, float]
    ) -> bool:
        """Whether PyTorch's outputs are about as far from those in double precision."""
        if not all(errors[i] <= ROUNDING_CAP and wanted[i].is_floating_point() for i in errors):
            return False
        if len(exact := self.reference.double_outputs(inputs)) != len(wanted):
            return False
        own = self._differences(wanted, [e.to(w.dtype) for e, w in zip(exact, wanted, strict=True)])
        return all(errors[i] <= ROUNDING_FACTOR * own[i].error < ROUNDING_FACTOR for i in errors)

    def _match_up_to_ties(
        self, wanted: list[Tensor], actual: Sequence[Tensor]
    ) -> list[Difference] | None:
        """The differences, if they are within the tolerance once tied items have changed places."""
        if len(wanted) != len(actual):
            return None
        # The rows of a batch are no list of items: each must stay where its input is.
        if all(self.signature.batch_axis(index) != 0 for index in range(len(actual))):
            want, got = ([to_numpy(each) for each in side] for side in (wanted, actual))
            if order := compare.tied_order(want, got, self.tolerance):
                actual = [each[order] for each in actual]
        differences = self._differences(wanted, actual)
        return None if any(each.error > self.tolerance for each in differences) else differences
