"""The one pass that computes metrics. Validation, the export gate and promotion all use it.

The metrics' state can be added up over blocks of rows or over ranks.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum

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

    def __init__(self, objective: Any, metrics: _Metrics, device: torch.device = _CPU) -> None:
        self.objective, self.device = objective, device
        self._metrics = _reset({name: metric.to(device) for name, metric in metrics.items()})
        # The metrics hold the state of the open block, and `_closed` holds those of the others.
        self._open: Hashable | None = None
        self._closed: dict[Hashable, _State] = {}
        self.on_add: Callable[[Any], object] | None = None
        """It is shown the outputs before the objective is, which may change them."""
        # torchmetrics can add up the ranks itself, but only if each has seen a batch, and for some
        # metrics only if all have seen equally many. `gather` has neither limit.
        for metric in self._metrics.values():
            for each in _torchmetrics(metric):
                each.sync_on_compute = each.dist_sync_on_step = each._to_sync = False

    def add(self, outputs: Any, batch: Any, block: Hashable = 0) -> None:
        if self.on_add:
            self.on_add(outputs)
        self._switch_to(block)
        self.objective.score(self._metrics, outputs, batch)

    def compute(
        self, blocks: Iterable[Hashable] | None = None, whole: Sequence[Hashable] = ()
    ) -> dict[str, float]:
        """Over all rows, or over those of `blocks`. A block counts as often as it is listed.

        A metric's `shared_states`, such as the documents that are searched, come from `whole`.
        """
        chosen = self._blocks() if blocks is None else list(blocks)
        if not chosen:
            raise DataError("data.val has no samples")
        if len(chosen) == 1 and not whole:
            self._switch_to(chosen[0])
            return _values(self._metrics)
        _set_to_sum(self._total_parts, [self.state(block) for block in chosen])
        for metric, *states in zip(self._total_parts, *map(self.state, whole), strict=True):
            for key in getattr(metric, "shared_states", ()) if whole else ():
                setattr(metric, key, _sum([each[key] for each in states], metric._reductions[key]))
        return _values(self._total)

    def state(self, block: Hashable) -> _State:
        return _state(self._parts) if block == self._open else self._closed[block]

    def gather(self, comm: Communicator) -> None:
        """Add the other ranks' state to that of rank 0, block by block."""
        own = {block: self.state(block) for block in self._blocks()}
        ranks = tree.to_device(comm.gather(tree.to_device(own, _CPU)), self.device)
        for block in {block for states in ranks for block in states}:
            self._switch_to(block)
            _set_to_sum(self._parts, [each[block] for each in ranks if block in each])

    def _blocks(self) -> list[Hashable]:
        return [] if self._open is None else [*self._closed, self._open]

    def _switch_to(self, block: Hashable) -> None:
        if self._open not in (None, block):
            self._closed[self._open] = _state(self._parts)
            if block in self._closed:
                _set_state(self._parts, self._closed.pop(block))
            else:
                _reset(self._metrics)
        self._open = block

    @cached_property
    def _parts(self) -> list[Any]:
        return summable_metrics(self._metrics)

    @cached_property
    def _total(self) -> _Metrics:
        return copy.deepcopy(self._metrics)

    @cached_property
    def _total_parts(self) -> list[Any]:
        return summable_metrics(self._total)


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


def _state(parts: Sequence[Any]) -> _State:
    # `reset` empties a list in place.
    values = ({key: getattr(metric, key) for key in metric._reductions} for metric in parts)
    return [{k: list(v) if isinstance(v, list) else v for k, v in own.items()} for own in values]


def _set_state(parts: Sequence[Any], state: _State) -> None:
    for metric, own in zip(parts, state, strict=True):
        for key, value in own.items():
            setattr(metric, key, value)
        metric._computed, metric._update_count = None, 1


def _set_to_sum(parts: Sequence[Any], states: Sequence[_State]) -> None:
    """torchmetrics' own `merge_state` refuses mAP, Pearson's correlation and others."""
    total = [
        {key: _sum([each[key] for each in own], how) for key, how in metric._reductions.items()}
        for metric, *own in zip(parts, *states, strict=True)
    ]
    _set_state(parts, total)


def _sum(values: list[Any], reduce: Any) -> Any:
    if isinstance(values[0], list):
        return [item for items in values for item in items]
    if reduce is dim_zero_cat:
        return dim_zero_cat(values)
    if reduce is dim_zero_sum and len({each.shape for each in values}) > 1:
        # Counts by class grow with the widest output that they have seen.
        return pad_sequence(values, batch_first=True).sum(0)
    return (reduce or torch.as_tensor)(torch.stack(values))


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
    after_batch: Callable[[Batch, list[Any]], None] | None = None,
) -> list[Scores]:
    """Score each predictor on the same batches.

    `after_batch` gets each batch, and the outputs of the predictors that answered it.
    """
    # An objective may hand out the same metrics every time, and may change a batch as it scores.
    several = len(predictors) > 1
    metrics = (
        copy.deepcopy(objective.metrics()) if several else objective.metrics() for _ in predictors
    )
    scores = [Scores(objective, each, device) for each in metrics]
    outputs: list[Any] = []
    for own in scores if after_batch else ():
        own.on_add = lambda given: outputs.append(tree.map_tensors(torch.clone, given))
    for batch in child.with_heartbeats(batches):
        for predictor, own in zip(predictors, scores, strict=True):
            data = tree.map_tensors(torch.clone, batch.data) if several else batch.data
            predictor.score(batch._replace(data=data), own)
        if after_batch:
            after_batch(batch, outputs.copy())
            outputs.clear()
    return scores
