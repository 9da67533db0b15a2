"""`trainrelay compare`, which needs no flow."""

from typing import Annotated

from cyclopts import Parameter

from trainrelay.cli.console import console_display
from trainrelay.cli.options import Json, ModelName
from trainrelay.cli.result import CommandResult
from trainrelay.registry.comparison import launch
from trainrelay.registry.comparison.report import describe


def compare(
    name: ModelName,
    a: Annotated[str, Parameter(help="The version to beat: a number, or an alias.")],
    b: Annotated[str, Parameter(help="The challenger. Its recipe gives the data and the rules.")],
    /,
    *,
    confidence: Annotated[float | None, Parameter(help="In place of promote.confidence.")] = None,
    json: Json = False,
) -> CommandResult:
    with console_display() as display:
        display.silence_libraries()
        data = launch.compare(name, a, b, confidence)
    verdict = "would replace" if data["would_promote"] else "would not replace"
    versions = data["version"], data["against"]
    parts = [f"{name} version {versions[0]} {verdict} version {versions[1]}: {data['reason']}"]
    for text, table in describe(data, versions, (data["figures"], data["champion_figures"])):
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in table]
        parts.append("\n".join(filter(None, [text, *rows])))
    return CommandResult(data, "\n\n".join(filter(None, parts)))
