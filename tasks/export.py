"""The task that exports a checkpoint and validates the file."""

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.export import launch, report_text
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.tasks import page
from trainrelay.tasks.decorator import task

_TITLE = "export step {checkpoint.step} as {format}"


@task(task_run_name=_TITLE)
def export(context: RunContext, checkpoint: Checkpoint, format: str, again: bool) -> ExportRecord:
    record, report = launch.export(context, checkpoint, format, again)
    title = _TITLE.format(checkpoint=checkpoint, format=format)
    page.report(f"export-{format}", title, report_text.markdown(report))
    return record
