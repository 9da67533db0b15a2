"""The one pass that computes metrics. Validation, the export gate and promotion all use it.

The metrics' state can be added up over blocks of rows or over ranks.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from trainrelay import tree
from trainrelay.distributed.communicator import Communicator
from trainrelay.errors import DataError, RecipeError
from trainrelay.process import child

_Metrics = Mapping[str, Any]
_State = list[dict[str, Any]]
"""What each torchmetrics.Metric in a `_Metrics` has gathered."""
_CPU = torch.device("cpu")


class Scores:
    """The metrics of one predictor over one pass. Each block of rows has a state of its own."""

    def __init__(self, objective: Any, metrics: _Metrics, device: torch.device) -> None:
        self.objective, self.device = objective, device
        self._metrics = _reset({name: metric.to(device) for name, metric in metrics.items()})
        self._blocks: dict[int, _Metrics] = {}
        # torchmetrics can add up the ranks itself, but only if each has seen a batch, and for some
        # metrics only if all have seen equally many. `gather` has neither limit.
        for metric in self._metrics.values():
            for each in _torchmetrics(metric):
                each.sync_on_compute = each.dist_sync_on_step = each._to_sync = False

    def add(self, outputs: Any, batch: Any, block: int = 0) -> None:
        if block not in self._blocks:
            self._blocks[block] = self._blank() if self._blocks else self._metrics
        self.objective.score(self._blocks[block], outputs, batch)

    def compute(self, blocks: Iterable[int] | None = None) -> dict[str, float]:
        """Over all rows, or over those of `blocks`. A block counts as often as it is listed."""
        chosen = [self._blocks[block] for block in (self._blocks if blocks is None else blocks)]
        if not chosen:
            raise DataError("data.val has no samples")
        if len(chosen) == 1:
            return _values(chosen[0])
        total = self._blank()
        _set_to_sum(total, [_state(each) for each in chosen])
        return _values(total)

    def gather(self, comm: Communicator) -> None:
        """Add the other ranks' state to that of rank 0, block by block."""
        own = {block: _state(metrics) for block, metrics in self._blocks.items()}
        ranks = tree.to_device(comm.gather(tree.to_device(own, torch.device("cpu"))), self.device)
        for block in {block for states in ranks for block in states}:
            if block not in self._blocks:
                self._blocks[block] = self._blank()
            _set_to_sum(self._blocks[block], [each[block] for each in ranks if block in each])

    def _blank(self) -> _Metrics:
        return _reset(copy.deepcopy(self._metrics))


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def _reset(metrics: _Metrics) -> _Metrics:
    for metric in metrics.values():
        metric.reset()
    return metrics


def _values(metrics: _Metrics) -> dict[str, float]:
    values: dict[str, Any] = {}
    for name, metric in metrics.items():
        value = metric.compute()
        values |= value if isinstance(value, dict) else {name: value}
    for name, value in values.items():
        if (size := torch.as_tensor(value).numel()) != 1:
            raise RecipeError(f"the objective's metric {name} has {size} values, not one")
    return {name: float(value) for name, value in values.items()}


def _torchmetrics(metric: Any) -> list[Any]:
    """The metric and those within it, as far as they are torchmetrics'."""
    modules = metric.modules() if isinstance(metric, torch.nn.Module) else ()
    return [each for each in modules if isinstance(each, Metric)]


def summable_metrics(metrics: _Metrics) -> list[Any]:
    for name, metric in metrics.items():
        if not _torchmetrics(metric):
            raise RecipeError(
                f"the objective's metric {name} is no torchmetrics.Metric, so what several "
                "processes have measured cannot be added up"
            )
    return [each for metric in metrics.values() for each in _torchmetrics(metric)]


def _state(metrics: _Metrics) -> _State:
    return [{key: getattr(m, key) for key in m._reductions} for m in summable_metrics(metrics)]


def _set_to_sum(metrics: _Metrics, states: Sequence[_State]) -> None:
    """torchmetrics' own `merge_state` refuses mAP, Pearson's correlation and others."""
    for metric, *own in zip(summable_metrics(metrics), *states, strict=True):
        for key, reduce in metric._reductions.items():
            values = [state[key] for state in own]
            if isinstance(values[0], list):
                setattr(metric, key, [item for items in values for item in items])
            elif reduce is dim_zero_cat:
                setattr(metric, key, dim_zero_cat(values))
            else:
                setattr(metric, key, (reduce or torch.as_tensor)(torch.stack(values)))
        metric._computed, metric._update_count = None, len(states)


class Batch(NamedTuple):
    number: int
    data: Any
    """What the collate function gave."""
    shared: Any = None
    """What was worked out once for all predictors, such as the model's inputs."""
    block: int | None = 0
    """The block of rows that it counts towards. With None, it is predicted but not scored."""


class Predictor(ABC):
    """A model or an exported file, whose outputs are to be scored."""

    @abstractmethod
    def predict(self, batch: Batch) -> Any:
        """The outputs, in the structure that the objective expects."""

    def score(self, batch: Batch, scores: Scores) -> None:
        """Override this to wrap both steps, for example to drop out after an error."""
        outputs = self.predict(batch)
        if batch.block is not None:
            scores.add(outputs, batch.data, batch.block)


def score_predictors(
    predictors: Sequence[Predictor],
    batches: Iterable[Batch],
    objective: Any,
    device: torch.device = _CPU,
) -> list[Scores]:
    """Score each predictor on the same batches."""
    # An objective may hand out the same metrics every time, and may change a batch as it scores.
    several = len(predictors) > 1
    metrics = (
        copy.deepcopy(objective.metrics()) if several else objective.metrics() for _ in predictors
    )
    scores = [Scores(objective, each, device) for each in metrics]
    for batch in child.with_heartbeats(batches):
        for predictor, own in zip(predictors, scores, strict=True):
            data = tree.map_tensors(torch.clone, batch.data) if several else batch.data
            predictor.score(batch._replace(data=data), own)
    return scores
