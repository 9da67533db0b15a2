"""The task that exports and validates."""

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.export import launch, report_text
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.runs.retries import RetryPolicy
from trainrelay.tasks import page
from trainrelay.tasks.options import as_task


def export(
    context: RunContext, checkpoint: Checkpoint, format: str, again: bool = False
) -> ExportRecord:
    name = f"export step {checkpoint.step} as {format}"

    def export() -> ExportRecord:
        made, report = launch.export(context, checkpoint, format, again)
        page.report(f"export-{format}", name, report_text.markdown(report))
        return made

    return as_task(export, name, RetryPolicy(context.recipe.train.retries))()
