"""The commands that run a flow."""

import logging
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from trainrelay import flows
from trainrelay.cli import summary
from trainrelay.cli.console import Display, displayed, silence_libraries
from trainrelay.cli.result import CommandResult, as_trainrelay_error
from trainrelay.errors import Outage, Refused, Superseded, TrainrelayError, UsageError
from trainrelay.flows.server import embedded_prefect
from trainrelay.process import spawn
from trainrelay.process.startup import uncollected
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle, report
from trainrelay.store.lookup import default_store, find_run
from trainrelay.store.outage_retry import without_retry
from trainrelay.store.status import read_status

log = logging.getLogger(__name__)


def run(recipe: str, overrides: Sequence[str], id: str | None) -> CommandResult:
    def work(display: Display) -> dict[str, Any]:
        loaded = load(recipe, overrides)
        with _prefect(
            display, first=lambda: lifecycle.check_code_unless_stored(default_store(), loaded, id)
        ):
            return flows.run(loaded, list(overrides), id)

    return _reported(work)


def resume(run: str | None, overrides: Sequence[str], new_code: bool) -> CommandResult:
    def work(display: Display) -> dict[str, Any]:
        run_id = lifecycle.run_to_resume(default_store(), run).run_id
        with _prefect(display):
            return flows.resume(run_id, list(overrides), new_code)

    return _reported(work)


def export(run: str, overrides: Sequence[str]) -> CommandResult:
    def work(display: Display) -> dict[str, Any]:
        run_id = find_run(default_store(), run).run_id
        with _prefect(display):
            return flows.export(run_id, list(overrides))

    answer = _reported(work)
    if not answer.error and read_status(find_run(default_store(), run).info())[0] != "finished":
        command = shlex.join(["trainrelay", "resume", answer.data["run_id"], *overrides])
        answer.text += (
            f"\n\nNothing was registered. To finish the run with these settings:\n  {command}"
        )
    return answer


def promote(name: str, version: int, alias: str | None, force: bool) -> CommandResult:
    with displayed() as display, _prefect(display):
        outcome = flows.promote(name, version, alias, force)
    return CommandResult(outcome, summary.promotion(outcome))


def _reported(work: Callable[[Display], dict[str, Any]]) -> CommandResult:
    with displayed() as display:
        try:
            data = work(display)
        except BaseException as failure:
            return _failed(as_trainrelay_error(failure), display)
    return CommandResult(data, summary.format_run(data))


def _failed(error: TrainrelayError, display: Display) -> CommandResult:
    data = report.empty_report()
    if display.run is None:
        return CommandResult(data, error=error)
    data["run_id"] = display.run.run_id
    with suppress(TrainrelayError):
        data = report.describe(without_retry(display.run), getattr(error, "exports", None))
    command = f"trainrelay resume {data['run_id']}"
    if isinstance(error, Refused):
        advice = f"The training is kept. To go on once that is mended: {command} [export.KEY=VALUE]"
    else:
        advice = "" if isinstance(error, Superseded | UsageError) else f"To continue: {command}"
    return CommandResult(data, error=error, advice=advice)


@contextmanager
def _prefect(display: Display, first: Callable[[], object] = lambda: None) -> Iterator[None]:
    """The server, torch and Prefect all load at once. `first` may refuse before any run exists."""
    log.info("starting")
    spawn.start()
    with ExitStack() as stack:
        stack.callback(spawn.stop)
        server = None
        if not os.environ.get("PREFECT_API_URL"):
            server = stack.enter_context(embedded_prefect.prefect_server())
            embedded_prefect.point_at(server)
        with uncollected():
            from trainrelay.flows.server import hosted_flow

        silence_libraries(display)
        first()
        if server:
            server.wait_until_ready()
        elif problem := hosted_flow.connection_error():
            raise Outage(f"cannot reach Prefect at {os.environ['PREFECT_API_URL']}: {problem}")
        stack.callback(hosted_flow.flush)
        yield
