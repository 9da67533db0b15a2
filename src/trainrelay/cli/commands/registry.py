"""`trainrelay promote` and `rollback`, which move an alias."""

from typing import Annotated

from cyclopts import Parameter

from trainrelay import flows
from trainrelay.cli.console import console_display
from trainrelay.cli.options import Json
from trainrelay.cli.result import CommandResult
from trainrelay.cli.startup import start_prefect, wait_for_prefect
from trainrelay.cli.summary import format_promotion

ModelName = Annotated[str, Parameter(help="The registered model.")]


def promote(
    name: ModelName,
    version: Annotated[int, Parameter(help="The challenger.")],
    /,
    *,
    alias: Annotated[str | None, Parameter(help="By default the recipe's.")] = None,
    force: Annotated[bool, Parameter(help="Promote it whatever the figures say.")] = False,
    json: Json = False,
) -> CommandResult:
    with console_display() as display, start_prefect(display) as server:
        wait_for_prefect(server)
        data = flows.promote(name, version, alias, force)
    return CommandResult(data, format_promotion(data))


def rollback(
    name: ModelName,
    /,
    *,
    alias: Annotated[str, Parameter(help="By default champion.")] = "champion",
    json: Json = False,
) -> CommandResult:
    from trainrelay.registry.launch import roll_back

    data = roll_back(name, alias)
    text = f"{name}@{alias} is version {data['version']} again, in place of {data['previous']}"
    return CommandResult(data, text)
