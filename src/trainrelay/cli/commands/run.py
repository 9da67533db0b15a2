"""The commands that run a flow: `trainrelay run`, `resume`, `export` and `promote`."""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated

from cyclopts import Parameter

from trainrelay import flows
from trainrelay.cli.console import Display, console_display
from trainrelay.cli.options import (
    AcceptNewInterface,
    Json,
    ModelName,
    Overrides,
    RecipeName,
    RunName,
)
from trainrelay.cli.result import CommandFailed, CommandResult, as_trainrelay_error
from trainrelay.cli.summary import format_promotion, format_run
from trainrelay.errors import Outage, Refused, Superseded, TrainrelayError, UsageError
from trainrelay.flows.notify.failures import FailureNotifier
from trainrelay.flows.server import embedded_prefect
from trainrelay.process import fork_server
from trainrelay.process.events import subscribed
from trainrelay.process.gc_freeze import gc_frozen
from trainrelay.recipe.load import load
from trainrelay.runs import report
from trainrelay.runs.context import RunOpened
from trainrelay.runs.lifecycle import check_code_unless_stored, run_to_resume
from trainrelay.store.base import Run
from trainrelay.store.lookup import default_store, find_run
from trainrelay.store.outage_retry import without_retry
from trainrelay.store.status import read_status

log = logging.getLogger(__name__)

_OVERRIDE = re.compile(r"\w+(\.\w+)+=|(export|promote|checkpoint)=")


def run(
    recipe: RecipeName,
    /,
    *overrides: Overrides,
    id: Annotated[str | None, Parameter(help="The same name and id continue one run.")] = None,
    skip_unchanged: Annotated[
        bool,
        Parameter(help="Make no run if the recipe, code and data are the last finished run's."),
    ] = False,
    json: Json = False,
) -> CommandResult:
    with _describing_failure() as display, FailureNotifier(id).watching() as notifier:
        loaded = load(recipe, overrides)
        notifier.use_recipe(loaded.recipe)
        # The code is checked while the server starts, before there is a flow run that would fail.
        with _prefect(display, lambda: check_code_unless_stored(default_store(), loaded, id)):
            data = flows.run(loaded, list(overrides), id, skip_unchanged)
    if data["skipped"]:  # `show` says whether that run was promoted, and is still the champion.
        from trainrelay.cli.commands.inspect import show  # At the top, it would delay the start.

        note = "Skipped, since nothing has changed. The last finished run:\n\n"
        return CommandResult(data, note + show(data["run_id"]).text)
    return CommandResult(data, format_run(data))


def resume(
    run: Annotated[str | None, Parameter(help="By default the newest unfinished run.")] = None,
    /,
    *overrides: Overrides,
    new_code: Annotated[
        bool, Parameter(help="Use your Python files as they are now, not the run's stored copy.")
    ] = False,
    json: Json = False,
) -> CommandResult:
    if run and _OVERRIDE.match(run):
        overrides = (run, *overrides)
        run = None
    with _describing_failure() as display:
        run_id = run_to_resume(default_store(), run).run_id
        with _prefect(display):
            data = flows.resume(run_id, list(overrides), new_code)
    return CommandResult(data, format_run(data))


def export(run: RunName, /, *overrides: Overrides, json: Json = False) -> CommandResult:
    with _describing_failure() as display:
        found = find_run(default_store(), run)
        with _prefect(display):
            data = flows.export(found.run_id, list(overrides))
    text = format_run(data)
    if read_status(found.info()).status != "finished":
        command = shlex.join(["trainrelay", "resume", found.run_id, *overrides])
        text += f"\n\nNothing was registered. To finish the run with these settings:\n  {command}"
    return CommandResult(data, text)


def promote(
    name: ModelName,
    version: Annotated[int, Parameter(help="The challenger.")],
    /,
    *,
    alias: Annotated[str | None, Parameter(help="By default the recipe's.")] = None,
    force: Annotated[bool, Parameter(help="Promote it whatever the figures say.")] = False,
    accept_new_interface: AcceptNewInterface = False,
    json: Json = False,
) -> CommandResult:
    with console_display() as display, _prefect(display):
        data = flows.promote(name, version, alias, force, accept_new_interface)
    return CommandResult(data, format_promotion(data))


@contextmanager
def _describing_failure() -> Iterator[Display]:
    opened: list[RunOpened] = []
    with console_display() as display, subscribed(RunOpened, opened.append):
        try:
            yield display
        except BaseException as error:
            run = opened[-1].run if opened else None
            raise CommandFailed(_describe(run, as_trainrelay_error(error))) from None


def _describe(run: Run | None, error: TrainrelayError) -> CommandResult:
    """As much of the run's JSON as the store still gives, and how to go on."""
    if run is None:
        return CommandResult(report.empty_report(), error=error)
    data = report.empty_report() | {"run_id": run.run_id}
    with suppress(TrainrelayError):
        data = report.describe(without_retry(run), getattr(error, "exports", None))
    command = f"trainrelay resume {run.run_id}"
    if isinstance(error, Refused) and data["exports"]:
        advice = f"The training is kept. To go on once that is mended: {command} [export.KEY=VALUE]"
    else:
        advice = "" if isinstance(error, Superseded | UsageError) else f"To continue: {command}"
    return CommandResult(data, error=error, advice=advice)


@contextmanager
def _prefect(display: Display, meanwhile: Callable[[], None] = lambda: None) -> Iterator[None]:
    """The fork server, Prefect's server and its client each take seconds, so they load at once."""
    log.info("starting")
    fork_server.start()
    with ExitStack() as stack:
        stack.callback(fork_server.stop)
        server = None
        if not (url := os.environ.get("PREFECT_API_URL")):
            server = stack.enter_context(embedded_prefect.prefect_server())
            embedded_prefect.point_at(server)
        with gc_frozen():
            from prefect import get_client

            from trainrelay.flows.server import hosted_flow

        display.silence_libraries()
        stack.callback(hosted_flow.flush)
        meanwhile()
        if server:
            server.wait_until_ready()
        else:
            with get_client(sync_client=True) as client:
                if problem := client.api_healthcheck():
                    raise Outage(f"cannot reach Prefect at {url}: {problem}")
        yield
