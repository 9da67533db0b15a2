"""`trainrelay serve`, `ui`, `deploy` and `drain`: the embedded servers, and deployments."""

import logging
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from json import loads
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from trainrelay.cli.console import console_display
from trainrelay.cli.options import Json, RecipeName
from trainrelay.cli.result import CommandResult
from trainrelay.errors import UsageError
from trainrelay.flows.server import embedded_prefect
from trainrelay.process import fork_server
from trainrelay.process.gc_freeze import gc_frozen
from trainrelay.recipe.load import load

if TYPE_CHECKING:
    from trainrelay.flows.deployment.deployments import Deployment

log = logging.getLogger(__name__)

MoreRecipes = Annotated[str, Parameter(help="More recipes.")]
PrefectPort = Annotated[int, Parameter(help="By default 4200, or a free one.")]
MlflowPort = Annotated[int, Parameter(help="By default 5000, or a free one.")]


def serve(
    recipe: RecipeName,
    /,
    *recipes: MoreRecipes,
    prefect_port: PrefectPort = 4200,
    mlflow_port: MlflowPort = 5000,
    json: Json = False,
) -> Iterator[CommandResult]:
    with console_display() as display:
        paths = {load(path): path for path in (recipe, *recipes)}
        fork_server.start()
        with gc_frozen():
            from trainrelay.flows.server.ui_servers import UiServers

        with UiServers(prefect_port, mlflow_port) as servers:
            log.info("starting")
            servers.start()
            if "prefect" in servers.started:
                embedded_prefect.point_at(servers.started["prefect"])
            with gc_frozen():
                from trainrelay.flows.deployment import deployments
                from trainrelay.flows.serve import loop

            display.silence_libraries()
            deployments.check(list(paths))
            servers.wait_until_ready()
            with deployments.prefect_client() as client:
                made = deployments.create(client, list(paths))
            text = f"{servers.as_text()}\n\n{_as_text(made)}\n\n"
            text += "Ctrl-C stops it. A run under way resumes later."
            yield CommandResult(servers.as_json() | _as_json(made), text)
            loop.serve_until_stopped(made, paths, servers)


def ui(
    *, prefect_port: PrefectPort = 4200, mlflow_port: MlflowPort = 5000, json: Json = False
) -> Iterator[CommandResult]:
    from trainrelay.flows.server.ui_servers import AlreadyServed, UiServers

    with UiServers(prefect_port, mlflow_port) as servers:
        try:
            servers.start()
            note = "\nCtrl-C stops them." if servers.started else ""
        except AlreadyServed:
            note = "\nAnother command is serving them already."
        servers.wait_until_ready()
        yield CommandResult(servers.as_json(), servers.as_text() + note)
        with console_display():
            while servers.started:
                time.sleep(0.5)
                servers.restart_dead()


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
    if poll is not None and not 10 <= poll <= 86400:
        raise UsageError("--poll takes 10 to 86400 seconds")
    if not re.fullmatch(r"\w[\w .-]*", queue):
        raise UsageError("--queue takes letters, digits, spaces and - _ .")
    variables = dict(map(_parse_job_variable, job or []))
    with console_display() as display:
        loaded = [load(path) for path in (recipe, *recipes)]
        fork_server.start()
        with gc_frozen():
            from prefect.settings import get_current_settings

            from trainrelay.flows.deployment import deployments
            from trainrelay.flows.deployment.work_pool import WorkPool

        if not get_current_settings().api.url:
            raise UsageError(
                "deploy needs PREFECT_API_URL, the server that the pool's workers ask for runs; "
                "for this machine alone, use `trainrelay serve`"
            )
        display.silence_libraries()
        deployments.check(loaded)
        work_pool = WorkPool(pool, queue, variables, poll)
        with deployments.prefect_client() as client:
            limit = work_pool.prepare(client, loaded)
            made = deployments.create(client, loaded, work_pool)
    lines = [_as_text(made), "", f"The queue {queue} runs {limit or 'any number'} at a time."]
    if not poll and any(each.takes_candidates for each in made):
        lines.append("The alias candidate is not watched. To watch it, add --poll SECONDS.")
    lines.append(f"Start a worker with: prefect worker start --pool {shlex.quote(pool)}")
    return CommandResult({"pool": pool, "queue": queue} | _as_json(made), "\n".join(lines))


def drain(*, json: Json = False) -> CommandResult:
    from trainrelay.flows.deployment.drain import drain

    count = drain()
    said = {0: "No run of a pool is under way here.", 1: "One run has stopped."}
    return CommandResult({"stopped": count}, said.get(count, f"{count} runs have stopped."))


def _parse_job_variable(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError("--job takes NAME=VALUE")
    try:
        return name, loads(value)
    except ValueError as error:
        if value.startswith(("{", "[")):
            raise UsageError(f"--job {name}: malformed JSON: {error}") from None
    return name, value


def _as_json(made: Sequence["Deployment"]) -> dict[str, Any]:
    return {"deployments": [{"name": each.name, "id": str(each.id)} for each in made]}


def _as_text(made: Sequence["Deployment"]) -> str:
    width = max(len(each.name) for each in made)
    return "\n".join(f"{each.name:<{width}}  {_when(each)}" for each in made)


def _when(deployment: "Deployment") -> str:
    schedule = deployment.loaded.recipe.schedule
    if deployment.kind == "reconcile":
        return "when an approval is cancelled, or a run fails"
    if deployment.kind != "run" or schedule is None:
        return "on request"
    if schedule.cron:
        return f"at {schedule.cron} ({schedule.timezone})"
    return f"every {schedule.interval} s"
