"""The training rows from which the ranges of activations, and the layers' errors, are learnt."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from trainrelay import tree
from trainrelay.build import build_validation_data
from trainrelay.export.optimize.base import Feed
from trainrelay.export.signature.signature import Signature
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.seeding import seed_for

_BATCH_SIZE = 4


def training_batches(builder: Builder, count: int, size: int) -> Iterator[Any]:
    """The `count` rows are drawn at random, since many data sets are sorted by class."""
    data = build_validation_data(builder, "train")
    if (samples := data.samples).is_stream:
        rows = list(islice(chain.from_iterable(data.groups()), count))
    else:
        random = np.random.RandomState(seed_for(samples.seed, "calibration", "numpy"))
        samples.seek(0, 0)
        rows = samples.fetch(random.permutation(samples.length or 0)[:count].tolist())
    return (samples.collate(rows[at : at + size]) for at in range(0, len(rows), size))


class CalibrationRows:
    def __init__(self, signature: Signature, count: int) -> None:
        self.signature, self.reference, self.count = signature, signature.reference, count
        self.are_training_rows = self.reference.builder.recipe.data.train is not None

    @cached_property
    def feeds(self) -> list[Feed]:
        size = _BATCH_SIZE if self.signature.batched else 1
        batches = training_batches(self.reference.builder, self.count, size)
        return [self._feed(self.reference.inputs(batch)) for batch in batches]

    @property
    def probe(self) -> Feed:
        """One small batch of validation rows, which every recipe has and every file takes."""
        rows = self.signature.first_rows[: _BATCH_SIZE if self.signature.batched else 1]
        return self._feed(self.reference.inputs_of(rows))

    def _feed(self, inputs: Any) -> Feed:
        arrays = (each.contiguous().numpy() for each in tree.tensors(inputs))
        return dict(zip(self.signature.interface.inputs, arrays, strict=True))
