"""Whether a file's answer to one batch is right: PyTorch's, or as near as rounding allows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trainrelay import tree
from trainrelay.export.gate import compare
from trainrelay.export.gate.compare import Difference
from trainrelay.export.signature.interface import Inputs, as_array
from trainrelay.export.signature.signature import Signature

ROUNDING_CAP = 0.05
"""An ill-conditioned model's own rounding excuses no error above this."""

_ROUNDING_FACTOR = 10
# How far the weights are moved, as shares of the tolerance. At the default, from 3 units in the
# last place to 100.
_NUDGES = (0.003, 0.01, 0.01, 0.03, 0.03, 0.03, 0.1, 0.1)


class BatchVerdict(NamedTuple):
    differences: list[Difference]
    """One for each output."""
    wrong: int | None
    """The first output that nothing excuses."""
    reference: Any
    """The PyTorch outputs that the file's were measured against."""
    excuse: str | None = None


def judge(
    signature: Signature, inputs: Inputs, expected: Any, actual: Sequence[Tensor], tolerance: float
) -> BatchVerdict:
    def against(reference: Any, outputs: Sequence[Tensor]) -> list[Difference]:
        pairs = enumerate(zip(tree.tensors(reference), outputs, strict=True))
        return [
            compare.difference(
                as_array(right), as_array(given), signature.batch_axis(i), signature.typical[i]
            )
            for i, (right, given) in pairs
        ]

    def beyond(differences: list[Difference]) -> list[int]:
        return [index for index, each in enumerate(differences) if each.error > tolerance]

    found = against(expected, actual)
    if not (wrong := beyond(found)):
        return BatchVerdict(found, None, expected)
    model, wanted = signature.reference, tree.tensors(expected)

    small = all(found[i].error <= ROUNDING_CAP and wanted[i].is_floating_point() for i in wrong)
    if small and (exact := model.exact_outputs(inputs)) and len(exact) == len(wanted):
        own = against(expected, [e.to(w.dtype) for e, w in zip(exact, wanted, strict=True)])
        if all(found[i].error <= _ROUNDING_FACTOR * own[i].error < _ROUNDING_FACTOR for i in wrong):
            return BatchVerdict(
                found, None, expected, "differ as much as PyTorch's own rounding does"
            )

    def matched(reference: Any) -> list[Difference] | None:
        arrays = [[as_array(each) for each in tree.tensors(side)] for side in (reference, actual)]
        if len(arrays[0]) != len(arrays[1]):
            return None
        # Rows of a batch are no list of items: each must stay where its input is.
        listed = all(signature.batch_axis(index) != 0 for index in range(len(actual)))
        order = compare.tied_order(arrays[0], arrays[1], tolerance) if listed else None
        differences = against(reference, [each[order] for each in actual] if order else actual)
        return None if beyond(differences) else differences

    if differences := matched(expected):
        return BatchVerdict(
            differences, None, expected, "list items of equal score in another order"
        )
    # A threshold or an argmax turns rounding into a large difference. The answer is still right
    # if PyTorch gives it with weights that differ by no more than rounding. The inputs stay as
    # they are, or a frozen test for one exact value would be excused too.
    for nudged in model.nudged_outputs(inputs, [tolerance * share for share in _NUDGES]):
        if differences := matched(nudged):
            return BatchVerdict(differences, None, nudged, "lie on a tie, where rounding decides")
    return BatchVerdict(found, wrong[0], expected)
