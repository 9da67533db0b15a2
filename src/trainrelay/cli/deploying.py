"""`trainrelay serve` and `trainrelay deploy`."""

import json
import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from trainrelay.cli.console import Display, displayed, silence_libraries
from trainrelay.cli.pages import Pages
from trainrelay.cli.result import CommandResult
from trainrelay.errors import Outage, UsageError
from trainrelay.flows.server import embedded_prefect
from trainrelay.process import spawn
from trainrelay.recipe.load import LoadedRecipe, load
from trainrelay.runs import lifecycle

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient

    from trainrelay.flows.deployment.deployments import Deployment

log = logging.getLogger(__name__)


def serve(recipes: Sequence[str], prefect_port: int, mlflow_port: int) -> CommandResult:
    with ExitStack() as stack:
        display = stack.enter_context(displayed())
        sources = [load(recipe) for recipe in recipes]
        pages = stack.enter_context(Pages(prefect_port, mlflow_port))
        log.info("starting")
        spawn.start()
        pages.start()
        if "prefect" in pages.servers:
            embedded_prefect.point_at(pages.servers["prefect"])
        from trainrelay.flows.deployment import deployments
        from trainrelay.flows.serve import loop

        _check(sources, display)
        pages.wait_until_ready()
        with _prefect() as client:
            made = deployments.create(client, sources)
        running = stack.pop_all()

    def keep_serving() -> None:
        with running:
            loop.until_stopped(made, dict(zip(sources, recipes, strict=True)), pages.keep_up)

    text = f"{pages.text()}\n\n{_listed(made)}\n\nCtrl-C stops it. A run under way resumes later."
    return CommandResult(pages.described() | _described(made), text, then=keep_serving)


def deploy(
    recipes: Sequence[str], name: str, queue: str, job: Sequence[str], poll: int | None
) -> CommandResult:
    if poll is not None and not 10 <= poll <= 86400:
        raise UsageError("--poll takes 10 to 86400 seconds")
    if not re.fullmatch(r"\w[\w .-]*", queue):
        raise UsageError("--queue takes letters, digits, spaces and - _ .")
    variables = dict(map(_job_variable, job))
    with displayed() as display:
        sources = [load(recipe) for recipe in recipes]
        from prefect.settings import get_current_settings

        if not get_current_settings().api.url:
            raise UsageError(
                "deploy needs PREFECT_API_URL, the server that the pool's workers ask for runs; "
                "for this machine alone, use `trainrelay serve`"
            )
        spawn.start()
        from trainrelay.flows.deployment import deployments, pools

        _check(sources, display)
        pool = deployments.Pool(name, queue, variables, poll)
        with _prefect() as client:
            limit = pools.prepare(client, pool)
            made = deployments.create(client, sources, pool)
    lines = [_listed(made), "", f"The queue {queue} runs {limit or 'any number'} at a time."]
    if not poll and any(each.takes_candidates for each in made):
        lines.append("The alias candidate is not watched. To watch it, add --poll SECONDS.")
    lines.append(f"Start a worker with: prefect worker start --pool {shlex.quote(name)}")
    return CommandResult({"pool": name, "queue": queue} | _described(made), "\n".join(lines))


def _check(sources: Sequence[LoadedRecipe], display: Display) -> None:
    """Now, and not at two in the morning."""
    from trainrelay.flows.deployment import deployments

    silence_libraries(display)
    try:
        deployments.check(sources)
        for source in sources:
            lifecycle.check_code(source)
    finally:
        spawn.stop()


@contextmanager
def _prefect() -> Iterator["SyncPrefectClient"]:
    from httpx import HTTPError, HTTPStatusError
    from prefect import get_client

    client = get_client(sync_client=True)
    try:
        with client:
            yield client
    except HTTPError as error:
        if isinstance(error, HTTPStatusError) and error.response.status_code in (409, 422):
            raise UsageError(f"Prefect refused it: {error.response.text}") from None
        cause = str(error).partition("\n")[0]
        raise Outage(f"cannot use Prefect at {client.api_url}: {cause}") from None


def _job_variable(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError("--job takes NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError as error:
        if value.startswith(("{", "[")):
            raise UsageError(f"--job {name}: malformed JSON: {error}") from None
    return name, value


def _described(made: Sequence["Deployment"]) -> dict[str, Any]:
    return {"deployments": [{"name": each.name, "id": str(each.id)} for each in made]}


def _listed(made: Sequence["Deployment"]) -> str:
    width = max(len(each.name) for each in made)
    return "\n".join(f"{each.name:<{width}}  {_when(each)}" for each in made)


def _when(deployment: "Deployment") -> str:
    schedule = deployment.loaded.recipe.schedule
    if deployment.kind == "reconcile":
        return "when an approval is cancelled"
    if deployment.kind != "run" or schedule is None:
        return "on request"
    if schedule.cron:
        return f"at {schedule.cron} ({schedule.timezone})"
    return f"every {schedule.interval} s"
