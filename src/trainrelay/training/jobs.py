"""The job of a training process."""

import torchmetrics

from trainrelay import torch_compat
from trainrelay.checkpoint.protocol.records import StageResult
from trainrelay.process import child
from trainrelay.runs.context import SETTINGS, RunContext
from trainrelay.training import stage

# The fork server imports this module, and so does once what each training process would repeat.
torch_compat.warm_up_optimizers()
torchmetrics.MeanMetric()  # The first metric reads the versions of the installed packages.


def train(context: RunContext, index: int) -> StageResult:
    """One attempt at the stage with this index. Every rank runs it."""
    if context.loaded.stages[index].recipe.train.engine != "torchrun":
        context.stored(SETTINGS)  # It fails if the artifacts lie in a folder that this node lacks.
    return stage.train(context, index, child.rank)
