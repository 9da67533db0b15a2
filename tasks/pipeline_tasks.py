"""The Prefect tasks of a run, in the order in which flows/pipeline.py calls them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.export import launch as exporting
from trainrelay.export.plots import read_plots
from trainrelay.export.report_text import markdown
from trainrelay.recipe.load import Stage
from trainrelay.registry import launch as registry
from trainrelay.registry.request import Approval, PromotionRequest, PromotionResult
from trainrelay.runs import lifecycle
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.tasks import page
from trainrelay.tasks.decision_page import comparison_markdown
from trainrelay.tasks.decorator import task
from trainrelay.training.launch import train_stage

_EXPORT_TITLE = "export step {checkpoint.step} as {format}"


@task(task_run_name="prepare data")
def prepare_data(context: RunContext) -> None:
    lifecycle.prepare_data(context)


def _train_run_name(parameters: dict[str, Any]) -> str:
    is_alone = len(parameters["context"].loaded.stages) == 1
    return "train" if is_alone else f"train {parameters['stage'].name}"


@task(task_run_name=_train_run_name)
def train(context: RunContext, stage: Stage, on_save: Callable[[int], None]) -> int:
    """Returns the step of the stage's best checkpoint."""
    return train_stage(context, stage, on_save).best


@task(task_run_name=_EXPORT_TITLE)
def export(context: RunContext, checkpoint: Checkpoint, format: str, again: bool) -> ExportRecord:
    record, report = exporting.export(context, checkpoint, format, again)
    title = _EXPORT_TITLE.format(checkpoint=checkpoint, format=format)
    page.report(
        f"export-{format}", title, markdown(report), "passed" if record.passed else "refused"
    )
    for name, svg in read_plots(context.run.files, checkpoint.step).items():
        page.picture(
            re.sub("[^a-z0-9]", "-", name.lower()), f"validation at step {checkpoint.step}", svg
        )
    return record


@task(task_run_name="register")
def register(context: RunContext, exports: Sequence[ExportRecord]) -> int:
    return registry.register(context, exports)


@task(task_run_name="promote")
def promote(request: PromotionRequest, answer: Approval | None = None) -> PromotionResult:
    result = registry.promote(request, answer)
    verdict = "promoted" if result.promoted else "declined"
    verdict = "awaits approval" if result.awaits_approval else verdict
    page.report("promotion", "", comparison_markdown(result), f"version {result.version} {verdict}")
    return result
