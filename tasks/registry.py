"""The tasks that register and promote."""

from collections.abc import Sequence

from trainrelay.export.report_text import escape_markdown
from trainrelay.registry import launch
from trainrelay.registry.request import Approval, PromotionRequest, PromotionResult
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.tasks import page
from trainrelay.tasks.decorator import task


@task(task_run_name="register")
def register(context: RunContext, exports: Sequence[ExportRecord]) -> int:
    return launch.register(context, exports)


@task(task_run_name="promote")
def promote(request: PromotionRequest, answer: Approval | None = None) -> PromotionResult:
    result = launch.promote(request, answer)
    page.report("promotion", "promotion", comparison_markdown(result))
    return result


def comparison_markdown(result: PromotionResult) -> str:
    """The decision, with a table of the figures of both versions."""
    verdict = f"is the {result.alias}" if result.promoted else "is not promoted"
    if result.awaits_approval:
        verdict = f"may become the {result.alias}"
    title = escape_markdown(f"{result.model} version {result.version} {verdict}")
    lines = [f"# {title}", "", escape_markdown(result.reason), ""]
    columns = {
        f"version {result.version}": result.compared_figures or result.figures,
        f"version {result.champion}, to beat": result.champion_figures,
    }
    if scored := {head: figures for head, figures in columns.items() if figures}:
        rows = [["figure", *scored], ["---"] * (len(scored) + 1)]
        rows += [
            [escape_markdown(name), *(_number(figures.get(name)) for figures in scored.values())]
            for name in result.figures
        ]
        lines += [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(lines) + "\n"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.6g}"
