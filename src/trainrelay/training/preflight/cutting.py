"""Whether cutting a batch into micro-batches changes its loss."""

import copy
import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from trainrelay.recipe.targets import Builder
from trainrelay.training.batches import TrainingData
from trainrelay.training.loading import Samples
from trainrelay.training.loop import Loop
from trainrelay.training.preflight import probe
from trainrelay.training.preflight.trial_loss import TrialLoss, trial_loss
from trainrelay.training.preserve import keep_if_small, preserved
from trainrelay.training.weighting import is_zoos

_SAMPLES = 64
# Two sets of so many draws from one distribution lie apart 3 times in a billion.
_DRAWS = 16
# A difference between real samples counts only if it dwarfs the loss's noise, since cutting does
# change a little what mixup blends.
_TIMES_THE_NOISE = 25


class Finding(Enum):
    SAME = auto()
    UNKNOWN = auto()
    """The loss could not be computed, or its noise hides whatever difference there is."""


class Difference(NamedTuple):
    samples: int
    whole: float
    cut: float


class _Cut(NamedTuple):
    sizes: list[int]
    batches: list[Any]
    """Some samples together, and then their two halves."""


def try_cutting(
    builder: Builder, data: TrainingData, loop: Loop, weight: Any
) -> Finding | Difference:
    """Two micro-batches are compared with their union, since a whole batch may not fit."""
    team = loop.strategy.team
    with (
        probe.readable(builder, "train", data.samples.collate) as samples,
        preserved(data.sampler, keep=keep_if_small),
        trial_loss(loop) as loss,
    ):
        if any(team.most(samples is None)) or samples is None or loss is None:
            return Finding.UNKNOWN
        return _Trial(builder, data, samples, loss, weight).run()


class _Trial:
    def __init__(
        self, builder: Builder, data: TrainingData, samples: Samples, loss: TrialLoss, weight: Any
    ) -> None:
        self.builder, self.data, self.samples = builder, data, samples
        self.loss, self.weight, self.team = loss, weight, loss.loop.strategy.team
        self.micro = math.ceil(data.size / data.parts)
        self.groups = cache(self._read_groups)

    def run(self) -> Finding | Difference:
        result: Finding | Difference = Finding.UNKNOWN
        cuts = self._loaded(lambda: (self._cut(rows, 0) for rows in self.groups()))
        for number, cut in enumerate(cuts):
            if number == 0 and not self.loss.settle(cut.batches[1]):
                return Finding.UNKNOWN
            # Such a loss gathers the other ranks' samples itself.
            if self.data.parts == self.team.size and any(
                self.team.most(self.loss.observer.communicates)
            ):
                return Finding.UNKNOWN
            if self._is_detector():
                result = Finding.UNKNOWN
                break
            pair = self._losses(cut, 0)
            if pair and not self._lie_apart([pair], 0):
                result = Finding.SAME
            elif pair:
                result = self._in_many_draws(number, None, _TIMES_THE_NOISE)
                break
        return self._with_copies() if result is Finding.UNKNOWN else result

    def _is_detector(self) -> bool:
        """It averages over boxes that it picks itself, so no `weight` could count them."""
        picks = self.loss.observer.shuffles or is_zoos(self.loss.objective.loss)
        return self.loss.conditions.training and any(self.team.most(picks))

    def _with_copies(self) -> Finding | Difference:
        """Blending, padding and counting do nothing to copies of a sample. Negatives do."""
        for copies in sorted({2, 2 * self.micro}):
            for cut in self._loaded(
                lambda n=copies: iter([self._cut(self.groups()[0][:1] * n, 0)])
            ):
                if self._losses(cut, 0):
                    return self._in_many_draws(0, copies, 0)
        return Finding.UNKNOWN

    def _in_many_draws(self, group: int, copies: int | None, margin: float) -> Finding | Difference:
        def cuts() -> Iterator[_Cut]:
            rows = self.groups()[group]
            return (self._cut(rows[:1] * copies if copies else rows, n) for n in range(_DRAWS))

        pairs = []
        for draw, cut in enumerate(self._loaded(cuts)):
            if pair := self._losses(cut, draw):
                pairs.append(pair)
                if not self._lie_apart(pairs, margin):
                    return Finding.UNKNOWN
        return Difference(sum(cut.sizes), *pairs[0]) if len(pairs) == _DRAWS else Finding.UNKNOWN

    def _losses(self, cut: _Cut, draw: int) -> tuple[float, float] | None:
        """The whole's, and the weighted mean of the parts'. None if they cannot be compared."""
        found = []
        for number, batch in enumerate(cut.batches):
            if (result := self.loss(batch, self.weight, draw, number)) is None:
                return None
            found.append(result)
        (whole, _), *halves = found
        weights = [weight for _, weight in halves] if self.weight else cut.sizes
        if not (math.isfinite(whole) and sum(weights)):
            return None
        total = sum(loss * weight for (loss, _), weight in zip(halves, weights, strict=True))
        return whole, total / sum(weights)

    def _lie_apart(self, pairs: Sequence[tuple[float, float]], margin: float) -> bool:
        wholes = [whole for whole, _ in pairs]
        if not (cuts := [cut for _, cut in pairs if math.isfinite(cut)]):
            return True
        # A GPU's convolutions round to 10 bits, even in fp32.
        rounding = 3e-3 if self.loss.loop.training.device.type == "cuda" else 1e-4
        if any(self.team.most(self.loss.observer.is_half)):
            rounding = 3e-2
        gap = max(min(wholes) - max(cuts), min(cuts) - max(wholes))
        noise = np.ptp(wholes) + np.ptp(cuts)
        return bool(gap > 1e-6 + rounding * max(map(abs, wholes + cuts)) + margin * noise)

    def _loaded(self, cuts: Any) -> Iterator[_Cut]:
        """As far as every process can load them."""
        loaded: Iterator[_Cut] = probe.aside(cuts, self.builder)
        while not any(self.team.most((cut := next(loaded, None)) is None)) and cut:
            yield cut

    def _cut(self, rows: list[Any], draw: int) -> _Cut:
        middle, batches = len(rows) // 2, []
        for number, part in enumerate((rows, rows[:middle], rows[middle:])):
            self.samples.seek_collate(draw, number)
            batches.append(self.samples.collate(_copied(part)))
        return _Cut([middle, len(rows) - middle], batches)

    def _read_groups(self) -> list[list[Any]]:
        """Samples that the first epoch puts into one batch, from batches all through it."""
        size = min(2 * self.micro, self.data.size)
        count = max(2, _SAMPLES // size)
        if self.samples.is_stream:
            rows = probe.stream(self.samples)
            groups = [list(islice(rows, size)) for _ in range(count)]
        else:
            order, groups = self.data.order(0), []
            within = range(0, self.data.size - size + 1, size)
            steps = range(0, len(order), self.data.size)
            starts = [step + at for step in steps[:: max(1, len(steps) // count)] for at in within]
            for start in starts[:: max(1, len(starts) // count)][:count]:
                self.samples.seek(0, start)
                indices = order[start : start + size]
                groups.append(
                    self.samples.fetch(indices if isinstance(indices, list) else indices.tolist())
                )
        # Fewer samples than that are never cut.
        return [
            rows
            for rows in groups
            if len(rows) > self.data.size / self.data.parts and len(rows) > 1
        ]


def _copied(rows: list[Any]) -> list[Any]:
    """A collate function may take its samples apart."""
    return [copy.deepcopy(row) for row in rows]
