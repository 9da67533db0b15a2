"""Finds what a trace has frozen: places where the model's Python reads a value from its input.

A trace keeps the branch that its example took. If the data takes both, the gate sees whether the
file follows. If it never does, the other branch is forced here, to learn whether there is one.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainrelay import torch_compat, tree
from trainrelay.export.gate.op_watcher import CallSite, OpWatcher
from trainrelay.export.reference_model import Inputs, ReferenceModel

# These are all the operations that turn a tensor into a Python value.
_READS = {
    *("__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
}


class ValueReads(OpWatcher):
    """Notes the values that are read from the inputs, and changes the one at `force`."""

    def __init__(self, force: CallSite | None = None) -> None:
        self.force = force
        self.values: dict[CallSite, set[int]] = defaultdict(set)
        self.operations: list[CallSite] = []
        self.first_number: CallSite | None = None
        """Where a size or a value first became a Python number."""

    def __call__(self, inputs: Sequence[Tensor]) -> Self:
        self._from_input = WeakIdKeyDictionary(dict.fromkeys(inputs))
        self.operations = []
        return super().__call__(inputs)

    def observe(self, site: CallSite, arguments: Any, result: Any) -> Any:
        sources, operation = tree.tensors(arguments), site.operation
        if operation.startswith("new_") or operation.endswith("_like"):
            sources = sources[1:]
        elif operation in ("to", "type_as", "expand_as", "view_as"):
            sources = sources[:1]
        made = sources[:1] if operation == "__setitem__" else tree.tensors(result)
        if made:
            self.operations.append(site)
        if not any(each in self._from_input for each in sources):
            return result
        for tensor in made:
            self._from_input[tensor] = None
            # A write to a slice is a write to the whole.
            base = torch_compat.view_base(tensor)
            if base is not None and any(tensor is each for each in sources):
                self._from_input[base] = None
        if operation in ("__len__", "__int__", "__float__", "item"):
            self.first_number = self.first_number or site
        if operation in _READS and len(self.values[site]) < 2:
            self.values[site].add(hash(np.asarray(result).tobytes()))
        return _another_value(result) if site == self.force else result


def frozen_sites(reference: ReferenceModel, example: Inputs, traced: ValueReads) -> set[CallSite]:
    """Sizes are tensors in a trace, so only what an ordinary pass reads too is a value."""
    if not traced.values:
        return set()
    reference.outputs(example, ordinary := ValueReads())
    return traced.values.keys() & ordinary.values.keys()


def untested_site(
    reference: ReferenceModel, example: Inputs, sites: Collection[CallSite], seen: ValueReads
) -> CallSite | None:
    """The first of `sites` that had one value in all the data, and where another would matter."""
    expected = tree.tensors(reference.outputs(example, usual := ValueReads()))
    for site in usual.values:
        if site not in sites or len(seen.values[site]) > 1:
            continue
        try:
            outputs = tree.tensors(reference.outputs(example, forced := ValueReads(site)))
        except Exception:  # an assertion: there is no other branch, only a check of the input
            continue
        same = len(outputs) == len(expected) and all(map(_same, outputs, expected))
        if not same or set(forced.operations) - set(usual.operations):
            return site
    return None


def selects_by_value(reference: ReferenceModel, example: Inputs) -> bool:
    """Whether the size of any result depends on values, as after a threshold."""
    with _TagRecorder() as seen:
        reference.outputs(example)
    return torch.Tag.dynamic_output_shape in seen.tags


class _TagRecorder(torch_compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tags: set[torch.Tag] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tags.update(func.tags)
        return func(*args, **(kwargs or {}))


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one.double(), other.double(), equal_nan=True)


def _another_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_another_value(item) for item in value]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value - 1 if value > 0 else value + 1
    other = value * 2 + 1
    return np.asarray(other, value.dtype) if isinstance(value, np.ndarray) else other
