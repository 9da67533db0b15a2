"""A promotion's decision as Markdown, for the flow run's page and the approval form."""

from trainrelay.registry.comparison.report import describe
from trainrelay.registry.description import as_markdown
from trainrelay.registry.request import PromotionResult
from trainrelay.secrets import without_credentials


def comparison_markdown(result: PromotionResult) -> str:
    """The verdict and its reason, the gain, the figures, the slices and the newly wrong rows."""
    verdict = f"is the {result.alias}" if result.promoted else "is not promoted"
    if result.awaits_approval:
        verdict = f"may become the {result.alias}"
    title = f"{result.model} version {result.version} {verdict}"
    parts = [f"# {_as_text(title)}", _as_text(result.reason)]
    figures = result.compared_figures or result.figures, result.champion_figures
    for text, table in describe(result.comparison, (result.version, result.champion), figures):
        rows = [list(map(_as_text, row)) for row in table]
        rows[1:1] = [["---"] * len(row) for row in rows[:1]]
        parts += [_as_text(text), "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _as_text(text: str) -> str:
    return as_markdown(without_credentials(text))
