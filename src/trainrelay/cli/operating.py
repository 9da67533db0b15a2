"""The options of the commands for unattended runs. Each imports its work late, as in `app`."""

from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter

from trainrelay.cli.options import Json, RecipeName
from trainrelay.cli.result import CommandResult

MoreRecipes = Annotated[str, Parameter(help="More recipes.")]


def serve(
    recipe: RecipeName,
    /,
    *recipes: MoreRecipes,
    prefect_port: Annotated[int, Parameter(help="By default 4200, or a free one.")] = 4200,
    mlflow_port: Annotated[int, Parameter(help="By default 5000, or a free one.")] = 5000,
    json: Json = False,
) -> CommandResult:
    """Run recipes on their schedules and from Prefect's UI, on this machine, until Ctrl-C."""
    from trainrelay.cli import deploying

    return deploying.serve([recipe, *recipes], prefect_port, mlflow_port)


def deploy(
    recipe: RecipeName,
    /,
    *recipes: MoreRecipes,
    pool: Annotated[str, Parameter(help="The Prefect work pool.")],
    queue: Annotated[
        str, Parameter(help="By default trainrelay. A new queue runs one at a time.")
    ] = "trainrelay",
    job: Annotated[
        list[str] | None,
        Parameter(help="A job variable of the pool, as NAME=VALUE. Repeat it for several."),
    ] = None,
    poll: Annotated[
        int | None,
        Parameter(help="Look for a version with the alias candidate every POLL seconds."),
    ] = None,
    json: Json = False,
) -> CommandResult:
    """Hand recipes and their code to a Prefect work pool, with their schedules."""
    from trainrelay.cli import deploying

    return deploying.deploy([recipe, *recipes], pool, queue, job or [], poll)


COMMANDS: list[Callable[..., CommandResult]] = [serve, deploy]
