"""The tasks that register and promote."""

from collections.abc import Callable, Sequence
from typing import Any

from prefect.artifacts import create_markdown_artifact

from trainrelay.export.reporting import as_text
from trainrelay.registry import launch
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import Export
from trainrelay.runs.retries import Retries
from trainrelay.tasks.options import as_task


def register(context: RunContext, exports: Sequence[Export]) -> int:
    return as_task(launch.register, "register", Retries(context.recipe.train.retries))(
        context, exports
    )


def promote(context: RunContext, decide: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    def promote() -> dict[str, Any]:
        outcome = decide()
        verdict = f"is the {outcome['alias']}" if outcome["promoted"] else "is not promoted"
        title = as_text(f"{outcome['model']} version {outcome['version']} {verdict}")
        create_markdown_artifact(f"# {title}\n\n{as_text(outcome['reason'])}\n", "promotion")
        return outcome

    return as_task(promote, "promote", Retries(context.recipe.train.retries))()
