"""The calls that ranges are learnt from: prompts, and steps that go on from their real caches."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from trainrelay.artifact.decoder import Decoder, left_padded
from trainrelay.artifact.processor_runtime import Arrays
from trainrelay.export.generation.whole_rows import WholeRows
from trainrelay.export.optimize.base import Feed
from trainrelay.export.optimize.calibration import training_batches
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.process import child

# All feeds are held at once, each step with its cache.
_ROWS, _BATCH_SIZE, _MOST_TOKENS = 32, 4, 128
_KEPT_POSITIONS = 16


class CacheCalibration:
    def __init__(self, reference: ReferenceModel, full: Decoder) -> None:
        self.reference, self.full = reference, full
        self.are_training_rows = reference.builder.recipe.data.train is not None

    @cached_property
    def feeds(self) -> list[Feed]:
        batches = training_batches(self.reference.builder, _ROWS, _BATCH_SIZE)
        return list(self._calls(child.with_heartbeats(batches)))

    @cached_property
    def probe(self) -> Feed:
        reference = self.reference
        return next(self._calls(map(reference.batch, reference.groups(_BATCH_SIZE))))

    def _calls(self, batches: Iterable[Any]) -> Iterator[Feed]:
        """All of a batch but its last token, and then that token."""
        for batch in batches:
            rows = WholeRows.of(self.reference.inputs(batch)).token_lists()
            ids, mask = left_padded([each[:_MOST_TOKENS] for each in rows])
            width = max(ids.shape[1] - 1, 1)
            keep = np.arange(width)[-_KEPT_POSITIONS:]
            prompts = self.full.inputs(ids[:, :width], mask[:, :width], keep=keep)
            yield self._named(prompts)
            if width < ids.shape[1]:
                cache = self.full.run(prompts)[1:]
                yield self._named(self.full.inputs(ids[:, width:], mask, cache))

    def _named(self, arrays: Arrays) -> Feed:
        names = (each["name"] for each in self.full.signature["inputs"])
        return dict(zip(names, arrays, strict=True))
