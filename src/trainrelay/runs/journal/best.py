"""A run's monitored metric as a tag, so that a list of runs need not read their checkpoints."""

import json
from collections.abc import Mapping
from typing import TypedDict

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol.history import History
from trainrelay.store.base import Run, RunInfo

_TAG = "trainrelay.metric"


class BestMetric(TypedDict):
    name: str
    value: float | None
    step: int


def metric_of(checkpoint: Checkpoint, metrics: Mapping[str, float | None]) -> BestMetric | None:
    """The one of `metrics` that ranks `checkpoint`, if anything does."""
    if checkpoint.monitor and (name := checkpoint.monitor["metric"]) in metrics:
        return BestMetric(name=name, value=metrics[name], step=checkpoint.step)
    return None


def best_metric(history: History) -> BestMetric | None:
    step = history.best
    return next((metric_of(each, each.metrics) for each in history.live if each.step == step), None)


def note_metric(run: Run, metric: BestMetric | None) -> None:
    run.set_tags({_TAG: json.dumps(metric)})


def has_noted_metric(info: RunInfo) -> bool:
    return _TAG in info.tags


def noted_metric(info: RunInfo) -> BestMetric | None:
    metric: BestMetric | None = json.loads(info.tags.get(_TAG, "null"))
    return metric
