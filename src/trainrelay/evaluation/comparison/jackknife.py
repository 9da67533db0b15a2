"""The statistics of a comparison: a paired delete-a-block jackknife, with Student's t.

Rows are dealt into blocks at random. How much the gain moves when one block is left out says how
much it would move on other rows. That takes one computation of the metric for each block, where a
bootstrap takes hundreds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from trainrelay.evaluation.comparison.result import DEFAULT_CONFIDENCE, Comparison, Slice, shorten
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.reproducibility.seeding import seed_for

BLOCKS = 20
# Metrics often arrive as float32, in which a drop of exactly `max_drop` may be a hair more.
_ROUNDING = 1e-6

SliceKey = tuple[str, str | None]
"""A field, and the value that the slice's rows have in it."""


class BlockDealer:
    """Deals each row or group into a block, independently of the others and of its position."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        # Unlike a Generator's, RandomState's numbers are the same in every NumPy release.
        self._random = np.random.RandomState(seed_for(seed, "blocks", "numpy"))

    def deal(self, count: int, groups: Sequence[str | None] | None = None) -> NDArray[np.int64]:
        """The blocks of the next `count` rows. A row whose group is None stands alone."""
        blocks = (self._random.random_sample(count) * BLOCKS).astype(np.int64)
        if groups is None:
            return blocks
        dealt = {group: seed_for(self.seed, "blocks", group) for group in set(groups) if group}
        pairs = zip(groups, blocks.tolist(), strict=True)
        return np.array([dealt[group] % BLOCKS if group else own for group, own in pairs])


class BlockedRows(Protocol):
    """Rows that both versions were scored on: all of them, or one slice."""

    @property
    def sizes(self) -> Mapping[int, int]:
        """The number of rows in each block that has any."""

    def figures(self, blocks: Sequence[int]) -> tuple[float, float]:
        """The challenger's and the champion's metric on these blocks. NaN is undefined."""


def compare(
    whole: BlockedRows, slices: Mapping[SliceKey, BlockedRows], mode: str, settings: PromoteConfig
) -> Comparison:
    """`mode` says whether the best value of the metric is its min or its max."""
    confidence = settings.confidence or DEFAULT_CONFIDENCE
    found = Comparison(sum(whole.sizes.values()), confidence, _margin(whole, 1 - confidence))
    if found.margin is None:
        units = f"values of {settings.group_by}" if settings.group_by else "rows or batches"
        problem = "the metric is undefined once some of the rows are left out"
        if not _has_enough_blocks(whole, 1 - confidence):
            problem = f"there are too few {units} to resample"
        found = replace(found, problem=problem)
    if not (rule := settings.slices):
        return found
    large = {key: rows for key, rows in slices.items() if sum(rows.sizes.values()) >= rule.min_rows}
    scored = [(_score_slice(key, rows, mode), rows) for key, rows in large.items()]
    # Bonferroni's correction: each slice gets an equal share of the chance of a false alarm.
    risk = (1 - confidence) / max(1, sum(each.gain is not None for each, _ in scored))
    judged = [_judge_slice(each, rows, rule.max_drop, risk) for each, rows in scored]
    judged.sort(key=lambda each: (not each.declines, -abs(each.gain or 0), -each.rows))
    return replace(found, slices=judged, small_slices=len(slices) - len(large))


def _score_slice(key: SliceKey, rows: BlockedRows, mode: str) -> Slice:
    by, value = key
    found = Slice(shorten(by), value and shorten(value), sum(rows.sizes.values()))
    new, old = rows.figures(sorted(rows.sizes))
    if not math.isfinite(new - old):
        return found
    gain = new - old if mode == "max" else old - new
    return replace(found, challenger=new, champion=old, gain=gain)


def _judge_slice(found: Slice, rows: BlockedRows, max_drop: float, risk: float) -> Slice:
    if found.gain is None or -found.gain <= max_drop + _ROUNDING * abs(found.champion or 0):
        return found
    margin = _margin(rows, risk)
    return replace(found, declines=margin is not None and -found.gain > margin)


def _margin(rows: BlockedRows, risk: float) -> float | None:
    """The true gain lies further than this below the measured one with probability `risk`."""
    if not _has_enough_blocks(rows, risk):
        return None
    blocks = sorted(rows.sizes)
    pairs = [rows.figures([each for each in blocks if each != left_out]) for left_out in blocks]
    gains, freedom = np.array([new - old for new, old in pairs]), len(blocks) - 1
    if not np.isfinite(gains).all():
        return None
    return float(stdtrit(freedom, 1 - risk) * math.sqrt(freedom * gains.var()))


def _has_enough_blocks(rows: BlockedRows, risk: float) -> bool:
    """A few blocks may all favour one version by chance, and would then show no spread at all."""
    return len(rows.sizes) > 1 and 0.5 ** len(rows.sizes) <= risk
