"""`serve` from its first round to its last: the dispatcher, and beside it an eye on MLflow."""

import logging
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from httpx import HTTPError
from prefect import get_client
from prefect.exceptions import PrefectException
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from trainrelay.errors import Interrupted, TrainrelayError
from trainrelay.flows import approval, deployed, links
from trainrelay.flows.deployment.deployments import Deployment
from trainrelay.flows.serve.dispatcher import Dispatcher
from trainrelay.flows.server.ui_servers import UiServers
from trainrelay.recipe.load import LoadedRecipe

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1
_MLFLOW_SECONDS = 3
# Launchers such as `timeout` and `uv run` deliver one request to stop as two signals.
_ECHO_SECONDS = 1


class _Trouble:
    """Carries on through a server's absence, and says so once."""

    def __init__(self, doing: str) -> None:
        self.doing, self.said = doing, False

    @contextmanager
    def borne(self) -> Iterator[None]:
        try:
            yield
        except (HTTPError, PrefectException, TrainrelayError) as error:
            if not self.said:
                log.warning("cannot %s, and will keep trying: %s", self.doing, error)
            self.said = True
        else:
            if self.said:
                log.info("can %s again", self.doing)
            self.said = False


def serve_until_stopped(
    deployments: Sequence[Deployment],
    recipes: Mapping[LoadedRecipe, str],
    servers: UiServers,
) -> None:
    """Raises `Interrupted` once a signal has come, and the run under way has saved and stopped."""
    signals: list[tuple[int, float]] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append((received, time.monotonic())))
    threading.Thread(target=_watch_mlflow, args=[deployments], daemon=True).start()
    trouble = _Trouble("ask Prefect for runs")
    # The next round is the retry. The client's own would hold up a request to stop for a minute.
    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client(sync_client=True) as client,
    ):
        dispatcher = Dispatcher(client, deployments, recipes)
        try:
            while not signals:
                servers.restart_dead()
                with trouble.borne():
                    dispatcher.round()
                time.sleep(_ROUND_SECONDS)
        finally:
            if dispatcher.running:
                log.info("waiting for the run to save; to stop at once, send the signal again")
            while not dispatcher.stop(
                bool(signals) and signals[-1][1] - signals[0][1] > _ECHO_SECONDS
            ):
                time.sleep(0.1)
            with _Trouble("tell Prefect of the stop").borne():
                dispatcher.hand_back()
                links.reconcile(client)
    raise Interrupted(signals[0][0])


def _watch_mlflow(deployments: Sequence[Deployment]) -> None:
    """In a thread of its own, so that a slow MLflow never delays a Cancel."""
    watched = {
        deployed.model_of(each.loaded.recipe): each.id
        for each in reversed(deployments)
        if each.takes_candidates
    }
    troubles = {model: _Trouble(f"look for a candidate of {model.name}") for model in watched}
    statuses = _Trouble("check the statuses in MLflow")
    with get_client(sync_client=True) as client:
        while True:
            for model, deployment in watched.items():
                with troubles[model].borne():
                    deployed.pass_on_candidate(client, model, deployment)
            with statuses.borne():
                links.reconcile(client)
                approval.reconcile(client)
            time.sleep(_MLFLOW_SECONDS)
