"""The monitored metric of both versions, with a state for each block of each slice."""

import copy
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from trainrelay import tree
from trainrelay.errors import RecipeError
from trainrelay.evaluation.comparison.columns import size_in_bytes
from trainrelay.evaluation.comparison.jackknife import SliceKey
from trainrelay.evaluation.comparison.result import CannotCompare
from trainrelay.evaluation.scores import Scores, summable_metrics
from trainrelay.process import child


class StateSize(NamedTuple):
    """What one block of one version holds."""

    fixed_bytes: int
    values_per_row: float
    """Above 0 if the metric keeps its rows, as an exact AUROC does."""
    keeps_objects: bool
    """Whether it keeps rows that cannot be joined into one tensor, as mAP does."""


class BlockedMetric:
    def __init__(self, objective: Any, name: str) -> None:
        self.name, metrics = name, objective.metrics()
        # A metric that gives several values has another name than they do.
        kept = {name: metrics[name]} if name in metrics else dict(metrics)
        try:
            self._parts = summable_metrics(kept)
        except RecipeError:
            raise CannotCompare(f"{name} is no torchmetrics.Metric, so it has no state") from None
        self._objective, self._kept = _OnlySome(objective, list(metrics)), kept
        self._scores = self._blank(), self._blank()
        self._sizes: dict[SliceKey | None, Counter[int]] = defaultdict(Counter)

    def add(self, key: SliceKey | None, block: int, rows: int, scored: Sequence[Any]) -> None:
        """`scored` has each version's outputs and its own copy of the batch. No key is all rows."""
        for scores, (outputs, batch) in zip(self._scores, scored, strict=True):
            scores.add(outputs, batch, (key, block))
        self._sizes[key][block] += rows

    def whole(self) -> "_Rows":
        return _Rows(self, None, self._sizes[None])

    def slices(self) -> dict[SliceKey, "_Rows"]:
        return {key: _Rows(self, key, sizes) for key, sizes in self._sizes.items() if key}

    def figures(self, blocks: Sequence[Hashable]) -> tuple[float, float]:
        """Fewer queries are still ranked among all documents, or their task would get easier."""
        child.heartbeat()
        shares = any(hasattr(each, "shared_states") for each in self._parts)
        whole = [(None, block) for block in self._sizes[None]] if shares else []
        with warnings.catch_warnings(record=True, action="always") as warned:
            try:
                new, old = (scores.compute(blocks, whole)[self.name] for scores in self._scores)
            except Exception:  # R² of one row, for example, is an error.
                return math.nan, math.nan
        # Where a metric is undefined, as AUROC is on one class, torchmetrics warns and gives 0.
        return (math.nan, math.nan) if warned and new == old == 0 else (new, old)

    def measure(self, outputs: Any, batch: Any, rows: int) -> StateSize:
        state, fixed, values, objects = self._state_after([(outputs, batch)]), 0, 0, False
        for metric, own in zip(self._parts, state, strict=True):
            for key, value in own.items():
                if isinstance(value, list):
                    values += sum(each.numel() for each in tree.tensors(value))
                    objects |= metric._reductions[key] is None
                else:
                    fixed += size_in_bytes(value)
        return StateSize(fixed, values / rows, objects)

    def scores_alike(self, one: Sequence[Any], other: Sequence[Any]) -> bool:
        """Whether two ways to cut the same rows, as pairs of outputs and batch, give one state."""
        states = ([v for own in self._state_after(x) for v in own.values()] for x in (one, other))
        pairs = zip(*(map(_flattened, state) for state in states), strict=True)
        return all(
            a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True)
            for a, b in pairs
        )

    def _state_after(self, pieces: Sequence[Any]) -> list[dict[str, Any]]:
        scores = self._blank()
        for piece in pieces:
            scores.add(*tree.map_tensors(torch.clone, piece))
        return scores.state(0)

    def _blank(self) -> Scores:
        return Scores(self._objective, copy.deepcopy(self._kept))


@dataclass
class _Rows:
    metric: BlockedMetric
    key: SliceKey | None
    sizes: Mapping[int, int]

    def figures(self, blocks: Sequence[int]) -> tuple[float, float]:
        return self.metric.figures([(self.key, block) for block in blocks])


class _OnlySome:
    """An objective that is given only some of its metrics. What it tells the others is dropped."""

    def __init__(self, objective: Any, names: Sequence[str]) -> None:
        self.objective, self.muted = objective, dict.fromkeys(names, _Muted())

    def score(self, metrics: Mapping[str, Metric], outputs: Any, batch: Any) -> None:
        self.objective.score({**self.muted, **metrics}, outputs, batch)


class _Muted:
    def update(self, *args: Any, **kwargs: Any) -> None:
        pass

    __call__ = forward = update


def _flattened(state: Any) -> torch.Tensor:
    return torch.cat([torch.zeros(0), *(each.flatten().double() for each in tree.tensors(state))])
