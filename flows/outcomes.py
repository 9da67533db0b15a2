"""The outcome of a run whose process was killed before it could record one.

`serve`, a worker and the automations each give such a flow run its state in Prefect. That state
becomes the run's outcome here.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import UUID

from httpx import HTTPError
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import State, StateType
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from trainrelay.errors import Outage
from trainrelay.flows.links import FLOW_RUN_TAG
from trainrelay.flows.notify.failures import FailureNotifier
from trainrelay.store.base import ID_TAG, Run, RunInfo
from trainrelay.store.lookup import default_store
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.runs import MlflowStore
from trainrelay.store.status import RunOutcome, read_status, record_outcome

_IDLE = {StateType.FAILED, StateType.CRASHED, StateType.CANCELLED, StateType.SCHEDULED}
_HANDOVER_SECONDS = 1


def outcome_of(state: State[Any]) -> RunOutcome:
    message = f"its flow run is {state.name}. {state.message or ''}".strip()
    return RunOutcome.because("failed" if state.is_failed() else "interrupted", "killed", message)


def record_end(flow_run: UUID, state: State[Any]) -> Run | None:
    """For a flow run that was given up. Returns its run, which a crash may have interrupted."""
    store = default_store()
    for info in store.search(str(flow_run)):
        if info.tags.get(FLOW_RUN_TAG) == str(flow_run):
            run = store.run(info)
            if read_status(info).status in ("running", "interrupted"):
                record_outcome(run, outcome_of(state))
            return run
    return None


def announce_killed_nights(name: str, but: str) -> None:
    """Where only cron runs a recipe, its next run is the first to find that the last was killed."""
    with suppress(Outage, HTTPError), get_client(sync_client=True) as client:
        record_killed_runs(
            client, wanted=lambda info: info.name == name and info.tags.get(ID_TAG) != but
        )


def record_killed_runs(
    client: SyncPrefectClient,
    stopped: UUID | None = None,
    wanted: Callable[[RunInfo], bool] = lambda _: True,
) -> None:
    """Record the outcome of each run that MLflow shows as running, and that nothing works on.

    `stopped` is a flow run whose process is known to be gone, whatever its state says.
    """
    running = MlflowStore(Connection.from_environment()).search_running(FLOW_RUN_TAG)
    for info in filter(wanted, running):
        try:
            flow_run = client.read_flow_run(UUID(info.tags[FLOW_RUN_TAG]))
        except (ObjectNotFound, ValueError):  # It belongs to another Prefect server.
            continue
        outcome = read_status(info)
        if flow_run.state and (flow_run.state.type in _IDLE or flow_run.id == stopped):
            outcome = outcome_of(flow_run.state)
        elif outcome.status != "interrupted" or flow_run.deployment_id:
            continue
        # A new attempt writes its link and then its status, and may be between the two.
        time.sleep(_HANDOVER_SECONDS)
        run = default_store().run(info)
        if run.info().tags == info.tags:
            # Nothing recovers a plain `trainrelay run`, so its crash is a failure to tell of.
            is_cancelled = flow_run.state and flow_run.state.is_cancelled()
            if not (flow_run.deployment_id or is_cancelled):
                FailureNotifier.of_stored(run).announce(outcome)
            record_outcome(run, outcome)
            # Nothing else tells Prefect that a plain `trainrelay run` was killed.
            if outcome.error and not flow_run.deployment_id:
                client.set_flow_run_state(flow_run.id, Crashed(message=outcome.error["message"]))
