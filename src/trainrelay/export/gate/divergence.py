"""Finds the first operation after which a file, or a second pass, differs from the model."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from trainrelay import tree
from trainrelay.export.errors import CannotShip
from trainrelay.export.gate import compare
from trainrelay.export.gate.op_watcher import CallSite, OpWatcher
from trainrelay.export.reference_model import to_numpy
from trainrelay.export.signature.signature import Signature
from trainrelay.reproducibility.seeding import reseed

_MAX_RESULTS, _MAX_BYTES = 1000, 1 << 30


class OutputRecorder(OpWatcher):
    """Copies the result of each operation, or just of those that `only` has recorded."""

    def __init__(self, only: "OutputRecorder | None" = None) -> None:
        self.only = only
        self.values: dict[CallSite, Tensor] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> Self:
        self.values.clear()
        self._bytes = 0
        return super().__call__(inputs)

    def observe(self, site: CallSite, arguments: Any, result: Any) -> Any:
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        if self.only is None:
            self._bytes += result.nbytes
            wanted = len(self.values) < _MAX_RESULTS and self._bytes < _MAX_BYTES
        else:
            wanted = site in self.only.values
        # What `empty` gives is different every time.
        if wanted and "empty" not in site.operation:
            self.values[site] = result.clone()
        return result


def first_difference(
    expected: dict[CallSite, Tensor], actual: dict[CallSite, Tensor], tolerance: float
) -> str | None:
    skipped = None
    for site, value in expected.items():
        if site not in actual:
            skipped = skipped or f"{site}, whose {site.operation} the file does not run"
        elif compare.difference(to_numpy(value), to_numpy(actual[site])).error > tolerance:
            return skipped or f"{site}, in the result of {site.operation}"
        else:  # the two agree again, so that was only another way to the same result
            skipped = None
    return skipped


def refuse_randomness(signature: Signature, tolerance: float) -> None:
    reference, passes = signature.reference, []
    inputs = reference.inputs_of(signature.first_rows[: reference.data.batch_size])
    for number in range(2):
        reseed(0, "gate", number)
        passes.append([to_numpy(each) for each in tree.tensors(reference.outputs(inputs))])
    for name, first, second in zip(signature.interface.outputs, *passes, strict=False):
        if (error := compare.difference(first, second).error) > tolerance:
            recorders = OutputRecorder(), OutputRecorder()
            for seed, recorder in enumerate(recorders):
                torch.manual_seed(seed)
                reference.outputs(inputs, recorder)
            raise CannotShip(
                f"the PyTorch model gives two answers for the same inputs in eval mode: {name} "
                f"differs by {error:.2g} of its scale, so no file can match it",
                "Look for F.dropout without training=self.training, noise, or state that forward "
                "changes",
                diverges_at=first_difference(recorders[0].values, recorders[1].values, tolerance),
            )
