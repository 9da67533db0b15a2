"""`trainrelay rollback`, which needs no flow."""

from typing import Annotated

from cyclopts import Parameter

from trainrelay.cli.options import AcceptNewInterface, Json, ModelName
from trainrelay.cli.result import CommandResult
from trainrelay.registry.launch import roll_back


def rollback(
    name: ModelName,
    /,
    *,
    alias: Annotated[str, Parameter(help="By default champion.")] = "champion",
    accept_new_interface: AcceptNewInterface = False,
    json: Json = False,
) -> CommandResult:
    data = roll_back(name, alias, accept_new_interface)
    text = f"{name}@{alias} is version {data['version']} again, in place of {data['previous']}"
    return CommandResult(data, text)
