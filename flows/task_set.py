"""The tasks that the pipeline calls, and a set of them that runs without Prefect."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.export import launch as export
from trainrelay.recipe.load import Stage
from trainrelay.registry import launch as registry
from trainrelay.registry.request import PromotionRequest, PromotionResult
from trainrelay.runs import lifecycle
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.runs.retries import RetryPolicy
from trainrelay.training import launch as training

T = TypeVar("T")


class TaskSet(NamedTuple):
    prepare_data: Callable[[RunContext], None]
    try_export_settings: Callable[[RunContext], None]
    train: Callable[[RunContext, Stage, Callable[[int], None]], object]
    export: Callable[[RunContext, Checkpoint, str, bool], ExportRecord]
    register: Callable[[RunContext, Sequence[ExportRecord]], int]
    promote: Callable[[PromotionRequest], PromotionResult]


def _with_retries(function: Callable[..., T]) -> Callable[..., T]:
    return lambda *arguments: RetryPolicy.for_task(arguments).call(function, *arguments)


# The tests and the soak run the pipeline with these. They retry as the Prefect tasks do.
PLAIN_TASKS = TaskSet(
    prepare_data=_with_retries(lifecycle.prepare_data),
    try_export_settings=export.try_export_settings,
    train=_with_retries(training.train_stage),
    export=_with_retries(lambda *arguments: export.export(*arguments)[0]),
    register=_with_retries(registry.register),
    promote=_with_retries(registry.promote),
)
