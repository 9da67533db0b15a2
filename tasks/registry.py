"""The tasks that register and promote."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from trainrelay.errors import Outage
from trainrelay.export.report_text import escape_markdown
from trainrelay.registry import launch
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.runs.retries import RetryPolicy
from trainrelay.tasks import page
from trainrelay.tasks.options import as_task


def register(context: RunContext, exports: Sequence[ExportRecord]) -> int:
    def register() -> int:
        return launch.register(context, exports)

    return as_task(register, "register", RetryPolicy(context.recipe.train.retries))()


def promote(decide: Callable[[], dict[str, Any]], retries: int) -> dict[str, Any]:
    def promote() -> dict[str, Any]:
        outcome = decide()
        page.report("promotion", "promotion", comparison(outcome))
        return outcome

    return as_task(promote, "promote", RetryPolicy(retries))()


def comparison(outcome: dict[str, Any]) -> str:
    """The decision in Markdown, with the figures of both versions."""
    verdict = f"is the {outcome['alias']}" if outcome["promoted"] else "is not promoted"
    if launch.awaits_approval(outcome):
        verdict = f"may become the {outcome['alias']}"
    title = escape_markdown(f"{outcome['model']} version {outcome['version']} {verdict}")
    lines = [f"# {title}", "", escape_markdown(outcome["reason"]), ""]
    grounds: dict[str, Any] = {}
    with suppress(Outage):  # the decision is made and stored; this is only its picture
        grounds = launch.grounds(outcome)
    columns = {
        f"version {outcome['version']}": grounds.get("compared_figures") or grounds.get("figures"),
        f"version {grounds.get('champion')}, to beat": grounds.get("champion_figures"),
    }
    if scored := {head: figures for head, figures in columns.items() if figures}:
        rows = [["figure", *scored], ["---"] * (len(scored) + 1)]
        rows += [
            [escape_markdown(name), *(_number(figures.get(name)) for figures in scored.values())]
            for name in grounds["figures"]
        ]
        lines += [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(lines) + "\n"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.6g}"
