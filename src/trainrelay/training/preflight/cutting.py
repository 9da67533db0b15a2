"""Whether cutting a batch into micro-batches changes its loss."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache, partial
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainrelay.data.loading import SeededSamples
from trainrelay.data.training import TrainingData
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.preserve import preserved_data
from trainrelay.training.loop import Loop
from trainrelay.training.preflight import probe
from trainrelay.training.preflight.trial_loss import TrialLoss, trial_loss
from trainrelay.training.weighting import is_zoos

T = TypeVar("T")
_Pair = tuple[list[Any], list[Any]]
"""The samples of two micro-batches."""

_SAMPLES, _MOST_PAIRS = 64, 32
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
    """Two micro-batches together, and then each alone."""


def try_cutting(
    builder: Builder, data: TrainingData, loop: Loop, weight: Any
) -> Finding | Difference:
    """Two micro-batches are compared with their union, since a whole batch may not fit."""
    comm = loop.strategy.comm
    with (
        probe.readable(builder, "train", data.samples.collate) as samples,
        preserved_data(data.sampler),
        trial_loss(loop) as loss,
    ):
        if any(comm.all_reduce_max(samples is None)) or samples is None or loss is None:
            return Finding.UNKNOWN
        return _Trial(builder, data, samples, loss, weight).run()


class _Trial:
    def __init__(
        self,
        builder: Builder,
        data: TrainingData,
        samples: SeededSamples,
        loss: TrialLoss,
        weight: Any,
    ) -> None:
        self.builder, self.data, self.samples = builder, data, samples
        self.loss, self.weight, self.comm = loss, weight, loss.loop.strategy.comm
        self.micro = math.ceil(data.size / data.parts)
        self.pairs = cache(self._read_pairs)

    def run(self) -> Finding | Difference:
        result: Finding | Difference = Finding.UNKNOWN
        cuts = self._loaded(lambda: (self._cut(pair, 0) for pair in self.pairs()))
        for number, cut in enumerate(cuts):
            if number == 0 and not self.loss.settle(cut.batches[1]):
                return Finding.UNKNOWN
            # Such a loss gathers the other ranks' samples itself.
            if self.data.parts == self.comm.world_size and any(
                self.comm.all_reduce_max(self.loss.observer.communicates)
            ):
                return Finding.UNKNOWN
            if self._is_detector():
                result = Finding.UNKNOWN
                break
            losses = self._losses(cut, 0)
            if losses and not self._lie_apart([losses], 0):
                result = Finding.SAME
            elif losses:
                result = self._in_many_draws(partial(self._pair, number), _TIMES_THE_NOISE)
                break
        return self._with_copies() if result is Finding.UNKNOWN else result

    def _is_detector(self) -> bool:
        """It averages over boxes that it picks itself, so no `weight` could count them."""
        picks = self.loss.observer.shuffles or is_zoos(self.loss.objective.loss)
        return self.loss.conditions.training and any(self.comm.all_reduce_max(picks))

    def _with_copies(self) -> Finding | Difference:
        """Blending, padding and counting do nothing to copies of a sample. Negatives do."""
        for count in sorted({1, self.micro}):
            pair = partial(self._copies, count)
            if any(self._losses(cut, 0) for cut in self._drawn(pair, 1)):
                return self._in_many_draws(pair, 0)
        return Finding.UNKNOWN

    def _in_many_draws(self, pair: Callable[[], _Pair], margin: float) -> Finding | Difference:
        found = []
        for draw, cut in enumerate(self._drawn(pair, _DRAWS)):
            if losses := self._losses(cut, draw):
                found.append(losses)
                if not self._lie_apart(found, margin):
                    return Finding.UNKNOWN
        return Difference(sum(cut.sizes), *found[0]) if len(found) == _DRAWS else Finding.UNKNOWN

    def _drawn(self, pair: Callable[[], _Pair], draws: int) -> Iterator[_Cut]:
        return self._loaded(lambda: (self._cut(pair(), draw) for draw in range(draws)))

    def _losses(self, cut: _Cut, draw: int) -> tuple[float, float] | None:
        """The whole's, and the weighted mean of the parts'. None if they cannot be compared."""
        found = []
        for number, batch in enumerate(cut.batches):
            if (result := self.loss(batch, self.weight, draw, number)) is None:
                return None
            found.append(result)
        (whole, _), *halves = found
        weights: Sequence[float] = [weight for _, weight in halves] if self.weight else cut.sizes
        if not (math.isfinite(whole) and any(weights)):
            return None
        total = sum(loss * weight for (loss, _), weight in zip(halves, weights, strict=True))
        return whole, total / math.fsum(weights)

    def _lie_apart(self, losses: Sequence[tuple[float, float]], margin: float) -> bool:
        wholes = [whole for whole, _ in losses]
        if not (cuts := [cut for _, cut in losses if math.isfinite(cut)]):
            return True
        # A GPU's convolutions round to 10 bits, even in fp32.
        rounding = 3e-3 if self.loss.loop.training.device.type == "cuda" else 1e-4
        if any(self.comm.all_reduce_max(self.loss.observer.is_half)):
            rounding = 3e-2
        gap = max(min(wholes) - max(cuts), min(cuts) - max(wholes))
        noise = np.ptp(wholes) + np.ptp(cuts)
        return bool(gap > 1e-6 + rounding * max(map(abs, wholes + cuts)) + margin * noise)

    def _loaded(self, cuts: Callable[[], Iterator[_Cut]]) -> Iterator[_Cut]:
        """As far as every process can load them."""
        loaded = probe.aside(cuts, self.builder)
        while not any(self.comm.all_reduce_max((cut := next(loaded, None)) is None)) and cut:
            yield cut

    def _cut(self, pair: _Pair, draw: int) -> _Cut:
        batches = []
        for number, rows in enumerate((pair[0] + pair[1], *pair)):
            self.samples.seek_collate(draw, number)
            batches.append(self.samples.collate(_copied(rows)))
        return _Cut([*map(len, pair)], batches)

    def _pair(self, number: int) -> _Pair:
        return self.pairs()[number]

    def _copies(self, count: int) -> _Pair:
        rows = self.pairs()[0][0][:1] * count
        return rows, rows

    def _read_pairs(self) -> list[_Pair]:
        """Neighbouring micro-batches of the first epoch, from all through it."""
        count, size = min(_MOST_PAIRS, max(2, _SAMPLES // self.micro)), self.data.size
        if self.samples.is_stream:
            order = list(islice(probe.stream(self.samples), (count + 1) * self.micro))
        else:
            order = self.data.order(0)
        steps = [order[at : at + size] for at in _spread(range(0, len(order), size), count)]
        lists = [step if isinstance(step, list) else step.tolist() for step in steps]
        pairs = _spread([each for step in lists for each in _ring(self.data.split(step))], count)
        if self.samples.is_stream:
            return pairs
        return [(self._fetch(a, n, 0), self._fetch(b, n, 1)) for n, (a, b) in enumerate(pairs)]

    def _fetch(self, indices: list[Any], *position: int) -> list[Any]:
        self.samples.seek(0, *position)
        return self.samples.fetch(indices)


def _ring(parts: list[T]) -> list[tuple[T, T]]:
    """Each with the next, and the last with the first."""
    return list(pairwise(parts + parts[:1] if len(parts) > 2 else parts))


def _spread(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[len(items) * number // count] for number in range(count)]


def _copied(rows: list[Any]) -> list[Any]:
    """A collate function may take its samples apart."""
    return [copy.deepcopy(row) for row in rows]
