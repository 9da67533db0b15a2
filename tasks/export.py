"""The task that exports and validates."""

from prefect.artifacts import create_markdown_artifact

from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.export import launch, reporting
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import Export
from trainrelay.runs.retries import Retries
from trainrelay.tasks.options import as_task


def export(context: RunContext, checkpoint: Checkpoint, format: str, again: bool = False) -> Export:
    name = f"export step {checkpoint.step} as {format}"

    def export() -> Export:
        made, report = launch.export(context, checkpoint, format, again)
        create_markdown_artifact(reporting.markdown(report), f"export-{format}", name)
        return made

    return as_task(export, name, Retries(context.recipe.train.retries))()
