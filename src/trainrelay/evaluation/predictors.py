"""The one pass that computes metrics. Validation, the export gate and promotion all use it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from trainrelay import tree
from trainrelay.evaluation.scores import Scores
from trainrelay.process import child

_CPU = torch.device("cpu")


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
