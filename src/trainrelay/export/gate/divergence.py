"""Finds the first operation after which a file, or a second pass, differs from the model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainrelay.export.gate import compare
from trainrelay.export.gate.op_watcher import CallSite, OpWatcher
from trainrelay.export.signature.interface import as_array

_MAX_TAPS, _MAX_BYTES = 1000, 1 << 30


class OutputRecorder(OpWatcher):
    """Keeps a copy of what each operation gives: of all, or in a trace of those at `only`."""

    def __init__(self, only: "OutputRecorder | None" = None) -> None:
        self.only = only
        self.values: dict[CallSite, Tensor] = {}

    def begin(self, inputs: Sequence[Tensor]) -> None:
        self.values, self._bytes = {}, 0

    def observe(self, site: CallSite, arguments: Any, result: Any) -> Any:
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        if self.only is None:
            self._bytes += result.nbytes
            wanted = len(self.values) < _MAX_TAPS and self._bytes < _MAX_BYTES
        else:
            wanted = site in self.only.values
        # What `empty` gives is different every time.
        if wanted and "empty" not in site.operation:
            self.values[site] = result.clone()
        return result


def first_difference(
    expected: OutputRecorder, actual: dict[CallSite, Tensor], tolerance: float
) -> str | None:
    skipped = None
    for site, value in expected.values.items():
        if site not in actual:
            skipped = skipped or f"{site}, whose {site.operation} the file does not run"
            continue
        found = compare.difference(as_array(value), as_array(actual[site]))
        if found.error > tolerance:
            return skipped or f"{site}, in the result of {site.operation}"
        skipped = None  # the two agree again, so that was only another way to the same result
    return skipped


def first_random(run: Callable[[OutputRecorder], object], tolerance: float) -> str | None:
    """Where two passes over the same inputs part."""
    passes = OutputRecorder(), OutputRecorder()
    for seed, taps in enumerate(passes):
        torch.manual_seed(seed)
        run(taps)
    return first_difference(passes[0], passes[1].values, tolerance)
