"""A schedule's ticks. Prefect keeps every one that was missed, and would run them all."""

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


def due(client: SyncPrefectClient, deployments: list[UUID]) -> list[FlowRun]:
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


def absorb(client: SyncPrefectClient, tick: FlowRun) -> int:
    """Skip the other ticks that are due as `tick` first starts: it does their work."""
    assert tick.deployment_id is not None
    skipped: set[UUID] = set()
    while others := {
        run.id
        for run in due(client, [tick.deployment_id])
        if run.auto_scheduled and not run.run_count and run.id not in skipped
    }:
        for other in others:
            why = f"The run {tick.name} stands in for it."
            client.set_flow_run_state(other, Cancelled(name="Skipped", message=why))
        skipped |= others
    return len(skipped)


def release_events(client: SyncPrefectClient, tick: UUID, scheduled: State[Any]) -> None:
    """Send an event in the place of the one for the state `scheduled`, which Prefect leaves out.

    If a tick starts within minutes of being made, its later events wait for that one, and no
    automation hears of them for a quarter of an hour.
    """
    resource = Resource({"prefect.resource.id": f"prefect.flow-run.{tick}"})
    event = Event(id=scheduled.id, event="trainrelay.tick.started", resource=resource)
    with suppress(HTTPError):
        client.request("POST", "/events", json=[event.model_dump(mode="json")])
