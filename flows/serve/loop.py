"""The main loop of `serve`: it polls Prefect for runs, and MLflow for candidates and statuses."""

import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from httpx import HTTPError
from prefect import get_client
from prefect.exceptions import PrefectException
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from trainrelay.errors import Interrupted, TrainrelayError
from trainrelay.flows import approval, deployed, outcomes
from trainrelay.flows.deployment import failed_runs
from trainrelay.flows.deployment.deployments import Deployment
from trainrelay.flows.serve.dispatcher import Dispatcher
from trainrelay.flows.server.ui_servers import UiServers
from trainrelay.recipe.load import LoadedRecipe

log = logging.getLogger(__name__)

_PREFECT_POLL_SECONDS = 1
_MLFLOW_POLL_SECONDS = 3
_ECHO_SECONDS = 1

_failing: set[str] = set()


@contextmanager
def _tolerating_outage(action: str) -> Iterator[None]:
    """Logs only the first failure of `action`, and the first success after it."""
    try:
        yield
    except (HTTPError, PrefectException, TrainrelayError) as error:
        if action not in _failing:
            log.warning("cannot %s, and will keep trying: %s", action, error)
        _failing.add(action)
    else:
        if action in _failing:
            log.info("can %s again", action)
        _failing.discard(action)


def serve_until_stopped(
    deployments: Sequence[Deployment], paths: dict[LoadedRecipe, str], servers: UiServers
) -> None:
    """Raises `Interrupted` once a signal has come, and the run under way has saved and stopped."""
    signals: list[tuple[int, float]] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append((received, time.monotonic())))
    threading.Thread(target=_watch_mlflow, args=[deployments], daemon=True).start()
    # The next poll is the retry. The client's own would hold up a request to stop for a minute.
    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client(sync_client=True) as client,
    ):
        dispatcher = Dispatcher(client, deployments, paths)
        try:
            while not signals:
                servers.restart_dead()
                with _tolerating_outage("ask Prefect for runs"):
                    dispatcher.poll()
                time.sleep(_PREFECT_POLL_SECONDS)
        finally:
            if dispatcher.running:
                log.info("waiting for the run to save; to stop at once, send the signal again")
            while not dispatcher.stop(at_once=_was_repeated(signals)):
                time.sleep(0.1)
            with _tolerating_outage("tell Prefect of the stop"):
                dispatcher.recover_runs()
                outcomes.record_killed_runs(client)
    raise Interrupted(signals[0][0])


def _was_repeated(signals: Sequence[tuple[int, float]]) -> bool:
    # Launchers such as `timeout` and `uv run` deliver one request to stop as two signals.
    return bool(signals) and signals[-1][1] - signals[0][1] > _ECHO_SECONDS


def _watch_mlflow(deployments: Sequence[Deployment]) -> None:
    """This runs in a thread of its own, so that a slow MLflow never delays a Cancel."""
    watched = {
        deployed.model_of(each.loaded.recipe): each.id
        for each in reversed(deployments)
        if each.takes_candidates
    }
    names = [each.name.partition("/")[2] for each in deployments if each.kind == "run"]
    with get_client(sync_client=True) as client:
        while True:
            for model, deployment in watched.items():
                with _tolerating_outage(f"look for a candidate of {model.name}"):
                    deployed.pass_on_candidate(client, model, deployment)
            with _tolerating_outage("check the statuses in MLflow"):
                outcomes.record_killed_runs(client)
                approval.reconcile(client)
            with _tolerating_outage("look for failed runs"):
                failed_runs.handle_failed_runs(client, names)
            time.sleep(_MLFLOW_POLL_SECONDS)
