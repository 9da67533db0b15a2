"""The tasks that lead to checkpoints."""

from collections.abc import Callable

from trainrelay.recipe.load import Stage
from trainrelay.runs.context import RunContext
from trainrelay.runs.lifecycle import prepare_data
from trainrelay.runs.retries import RetryPolicy
from trainrelay.tasks.options import as_task
from trainrelay.training import launch


def prepare(context: RunContext) -> None:
    as_task(prepare_data, "prepare data", RetryPolicy(context.recipe.train.retries))(context)


def train(context: RunContext, stage: Stage, on_save: Callable[[int], None]) -> int:
    """Returns the step of the stage's best checkpoint."""

    def train() -> int:
        return launch.train_stage(context, stage, on_save).best

    name = "train" if len(context.loaded.stages) == 1 else f"train {stage.name}"
    return as_task(train, name, launch.retries_for(context, stage))()
