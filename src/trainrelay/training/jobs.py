"""The job of a training process."""

from trainrelay.checkpoint.protocol.records import StageResult
from trainrelay.process import child
from trainrelay.runs.context import SETTINGS, RunContext
from trainrelay.training import preload, stage  # noqa: F401


def train(context: RunContext, index: int) -> StageResult:
    """One attempt at the stage with this index. Every rank runs it."""
    context.outage_retry.on_wait = child.heartbeat
    if context.loaded.stages[index].recipe.train.engine == "ray":
        context.stored(SETTINGS)  # It fails if the artifacts lie in a folder that this node lacks.
    return stage.train(context, index, child.rank)
