"""The tasks that lead to checkpoints."""

from collections.abc import Callable
from typing import Any

from trainrelay.recipe.load import Stage
from trainrelay.runs import lifecycle
from trainrelay.runs.context import RunContext
from trainrelay.tasks.decorator import task
from trainrelay.training import launch


@task(task_run_name="prepare data")
def prepare_data(context: RunContext) -> None:
    lifecycle.prepare_data(context)


def _train_run_name(parameters: dict[str, Any]) -> str:
    is_alone = len(parameters["context"].loaded.stages) == 1
    return "train" if is_alone else f"train {parameters['stage'].name}"


@task(task_run_name=_train_run_name)
def train(context: RunContext, stage: Stage, on_save: Callable[[int], None]) -> int:
    """Returns the step of the stage's best checkpoint."""
    return launch.train_stage(context, stage, on_save).best
