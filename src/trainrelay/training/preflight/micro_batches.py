"""Whether cutting a batch into micro-batches changes its loss."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainrelay.data.loading import SeededSamples
from trainrelay.data.training import TrainingData
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.preserve import preserved_data
from trainrelay.training.loss_weights import is_from_zoo
from trainrelay.training.preflight import probe
from trainrelay.training.preflight.trial_loss import TrialLoss, trial_loss
from trainrelay.training.train_step import TrainStep

T = TypeVar("T")
_Pair = tuple[list[Any], list[Any]]
"""The samples of two micro-batches."""

_SAMPLES, _MOST_PAIRS = 64, 32
# Two sets of this many draws from one distribution fail to overlap 3 times in a billion.
_DRAWS = 16
# A difference between real samples counts only if it dwarfs the loss's noise, since cutting does
# change a little what mixup blends.
_TIMES_THE_NOISE = 25


class CutResult(Enum):
    SAME = auto()
    UNKNOWN = auto()
    """The loss could not be computed, or its noise hides whatever difference there is."""


class LossMismatch(NamedTuple):
    samples: int
    whole: float
    cut: float


class _PairBatches(NamedTuple):
    sizes: list[int]
    batches: list[Any]
    """Two micro-batches together, and then each alone."""


def compare_cut_loss(
    builder: Builder, data: TrainingData, step: TrainStep, weight: Any
) -> CutResult | LossMismatch:
    """Two micro-batches are compared with their union, since a whole batch may not fit."""
    comm = step.strategy.comm
    with (
        probe.open_samples(builder, "train", data.samples.collate) as samples,
        preserved_data(data.sampler),
        trial_loss(step) as loss,
    ):
        if any(comm.all_reduce_max(samples is None)) or samples is None or loss is None:
            return CutResult.UNKNOWN
        return _CutTrial(builder, data, samples, loss, weight).run()


@dataclass
class _CutTrial:
    builder: Builder
    data: TrainingData
    samples: SeededSamples
    loss: TrialLoss
    weight: Any

    def __post_init__(self) -> None:
        self.comm = self.loss.step.strategy.comm
        self.micro_size = math.ceil(self.data.batch_size / self.data.micro_batches)

    def run(self) -> CutResult | LossMismatch:
        result: CutResult | LossMismatch = CutResult.UNKNOWN
        cuts = self._loaded(lambda: (self._cut(pair, 0) for pair in self.pairs))
        for number, cut in enumerate(cuts):
            if number == 0 and not self.loss.find_conditions(cut.batches[1]):
                return CutResult.UNKNOWN
            # Such a loss gathers the other ranks' samples itself.
            if self.data.micro_batches == self.comm.world_size and any(
                self.comm.all_reduce_max(self.loss.observer.communicates)
            ):
                return CutResult.UNKNOWN
            if self._is_detector():
                result = CutResult.UNKNOWN
                break
            losses = self._losses(cut, 0)
            if losses and not self._lie_apart([losses], 0):
                result = CutResult.SAME
            elif losses:
                result = self._in_many_draws(partial(self._pair, number), _TIMES_THE_NOISE)
                break
        return self._with_copies() if result is CutResult.UNKNOWN else result

    def _is_detector(self) -> bool:
        """A detector averages over boxes that it picks itself, which no `weight` could count."""
        picks = self.loss.observer.shuffles or is_from_zoo(self.loss.objective.loss)
        return self.loss.conditions.training and any(self.comm.all_reduce_max(picks))

    def _with_copies(self) -> CutResult | LossMismatch:
        """On copies of one sample, only in-batch negatives or a sum still change the loss."""
        for count in sorted({1, self.micro_size}):
            pair = partial(self._copies, count)
            if any(self._losses(cut, 0) for cut in self._drawn(pair, 1)):
                return self._in_many_draws(pair, 0)
        return CutResult.UNKNOWN

    def _in_many_draws(self, pair: Callable[[], _Pair], margin: float) -> CutResult | LossMismatch:
        found = []
        for draw, cut in enumerate(self._drawn(pair, _DRAWS)):
            if losses := self._losses(cut, draw):
                found.append(losses)
                if not self._lie_apart(found, margin):
                    return CutResult.UNKNOWN
        if len(found) < _DRAWS:
            return CutResult.UNKNOWN
        return LossMismatch(sum(cut.sizes), *found[0])

    def _drawn(self, pair: Callable[[], _Pair], draws: int) -> Iterator[_PairBatches]:
        return self._loaded(lambda: (self._cut(pair(), draw) for draw in range(draws)))

    def _losses(self, cut: _PairBatches, draw: int) -> tuple[float, float] | None:
        """The loss of the whole, and the weighted mean of the parts' losses, or None."""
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
        rounding = 3e-3 if self.loss.step.state.device.type == "cuda" else 1e-4
        if any(self.comm.all_reduce_max(self.loss.observer.is_half)):
            rounding = 3e-2
        gap = max(min(wholes) - max(cuts), min(cuts) - max(wholes))
        noise = np.ptp(wholes) + np.ptp(cuts)
        return bool(gap > 1e-6 + rounding * max(map(abs, wholes + cuts)) + margin * noise)

    def _loaded(self, cuts: Callable[[], Iterator[_PairBatches]]) -> Iterator[_PairBatches]:
        """The batches of `cuts`, for as long as every process can load them."""
        loaded = probe.in_worker(cuts, self.builder)
        while not any(self.comm.all_reduce_max((cut := next(loaded, None)) is None)) and cut:
            yield cut

    def _cut(self, pair: _Pair, draw: int) -> _PairBatches:
        batches = []
        for number, rows in enumerate((pair[0] + pair[1], *pair)):
            self.samples.seek_collate(draw, number)
            # Copies, because a collate function may take its samples apart.
            batches.append(self.samples.collate([copy.deepcopy(row) for row in rows]))
        return _PairBatches([*map(len, pair)], batches)

    def _pair(self, number: int) -> _Pair:
        return self.pairs[number]

    def _copies(self, count: int) -> _Pair:
        rows = self.pairs[0][0][:1] * count
        return rows, rows

    @cached_property
    def pairs(self) -> list[_Pair]:
        """Neighbouring micro-batches of the first epoch, from all through it."""
        count, size = min(_MOST_PAIRS, max(2, _SAMPLES // self.micro_size)), self.data.batch_size
        if self.samples.is_stream:
            order = list(islice(probe.read_stream(self.samples), (count + 1) * self.micro_size))
        else:
            order = self.data.order(0)
        steps = [order[at : at + size] for at in _spread(range(0, len(order), size), count)]
        lists = [each if isinstance(each, list) else each.tolist() for each in steps]
        pairs = _spread([each for step in lists for each in _ring(self.data.split(step))], count)
        if self.samples.is_stream:
            return pairs
        return [(self._fetch(a, n, 0), self._fetch(b, n, 1)) for n, (a, b) in enumerate(pairs)]

    def _fetch(self, indices: list[Any], *position: int) -> list[Any]:
        self.samples.seek(0, *position)
        return self.samples.fetch(indices)


def _ring(parts: list[T]) -> list[tuple[T, T]]:
    """Pairs each part with the next, and the last with the first."""
    return list(pairwise(parts + parts[:1] if len(parts) > 2 else parts))


def _spread(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[len(items) * number // count] for number in range(count)]
