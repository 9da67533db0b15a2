"""The runs that a schedule makes. Prefect keeps every one that was missed, and would run all."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from httpx import HTTPError
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.sorting import FlowRunSort
from prefect.events import Event, Resource
from prefect.states import Cancelled


def read_due(client: SyncPrefectClient, deployments: list[UUID]) -> list[FlowRun]:
    """The runs that could start now. A run that resumes keeps its first place in the queue."""
    wanted = {
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "next_scheduled_start_time": {"before_": datetime.now(UTC)},
    }
    return client.read_flow_runs(
        deployment_filter=DeploymentFilter.model_validate({"id": {"any_": deployments}}),
        flow_run_filter=FlowRunFilter.model_validate(wanted),
        sort=FlowRunSort.EXPECTED_START_TIME_ASC,
    )


def skip_missed(client: SyncPrefectClient, flow_run: FlowRun) -> int:
    """Skip the other scheduled runs that are due, because `flow_run` does their work."""
    assert flow_run.deployment_id is not None
    skipped: set[UUID] = set()
    while others := {
        run.id
        for run in read_due(client, [flow_run.deployment_id])
        if run.auto_scheduled and not run.run_count and run.id not in skipped
    }:
        for other in others:
            why = f"The run {flow_run.name} stands in for it."
            client.set_flow_run_state(other, Cancelled(name="Skipped", message=why))
        skipped |= others
    return len(skipped)


def release_events(client: SyncPrefectClient, flow_run: UUID, scheduled: State[Any]) -> None:
    """Send an event in the place of the one for the state `scheduled`, which Prefect leaves out.

    If a run starts within minutes of being made, its later events wait for that one, and no
    automation hears of them for a quarter of an hour.
    """
    resource = Resource({"prefect.resource.id": f"prefect.flow-run.{flow_run}"})
    event = Event(id=scheduled.id, event="trainrelay.tick.started", resource=resource)
    with suppress(HTTPError):
        client.request("POST", "/events", json=[event.model_dump(mode="json")])
