"""Announces the failed runs of deployments, also those whose own process could not.

The deployment's labels hold `notify`, since a worker gets the recipe from the store, which may be
what has failed.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from httpx import HTTPError
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.sorting import FlowRunSort

from trainrelay.errors import Outage
from trainrelay.flows import links, outcomes
from trainrelay.flows.notify.failures import FailureNotifier, stored_settings
from trainrelay.flows.notify.receipts import RECEIPTS_KEY
from trainrelay.recipe.schema import Recipe
from trainrelay.recipe.sections.notify import NotifyConfig

RUN_FLOW = "trainrelay-run"

_NAME_LABEL, _NOTIFY_LABEL = "trainrelay.name", "trainrelay.notify"
_HANDLED_LABEL = "trainrelay.handled-failure"
# An older failure is no news to someone who has only just added `notify`.
_NEWS_FOR = timedelta(days=1)
_MOST_AT_ONCE = 20


@dataclass(frozen=True)
class FlowRunReceipts:
    """Every machine that may retry the flow run sees these, also while the store is down."""

    client: SyncPrefectClient
    flow_run: UUID

    def read(self) -> str | None:
        with suppress(HTTPError):
            labels = self.client.read_flow_run(self.flow_run).labels or {}
            return str(labels.get(RECEIPTS_KEY, ""))
        return None

    def write(self, text: str) -> None:
        with suppress(HTTPError):
            self.client.update_flow_run_labels(self.flow_run, {RECEIPTS_KEY: text})


def notify_labels(recipe: Recipe) -> dict[str, str]:
    return {_NAME_LABEL: recipe.name, _NOTIFY_LABEL: recipe.notify.model_dump_json()}


def notifier_for(
    client: SyncPrefectClient, flow_run: UUID, labels: Mapping[str, Any]
) -> FailureNotifier:
    """`labels` are the deployment's. Those of an export or a promotion name nobody."""
    return FailureNotifier(
        id=str(flow_run),
        page=links.flow_run_page(flow_run),
        name=labels.get(_NAME_LABEL, "a recipe"),
        settings=NotifyConfig.model_validate_json(labels.get(_NOTIFY_LABEL, "{}")),
        receipts=FlowRunReceipts(client, flow_run),
    )


def mark_handled(client: SyncPrefectClient, flow_run: UUID) -> None:
    """Until a Retry has started the flow run again, `handle_failed_runs` passes over it."""
    count = client.read_flow_run(flow_run).run_count
    client.update_flow_run_labels(flow_run, {_HANDLED_LABEL: count})


def handle_failed_runs(client: SyncPrefectClient, deployment_names: Sequence[str]) -> None:
    """Record and announce the runs that `serve`, an automation or a person has marked Failed."""
    for flow_run in client.read_flow_runs(
        flow_filter=FlowFilter.model_validate({"name": {"any_": [RUN_FLOW]}}),
        deployment_filter=DeploymentFilter.model_validate({"name": {"any_": deployment_names}}),
        flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": ["FAILED"]}}}),
        sort=FlowRunSort.END_TIME_DESC,
        limit=_MOST_AT_ONCE,
    ):
        is_handled = (flow_run.labels or {}).get(_HANDLED_LABEL) == flow_run.run_count
        state = flow_run.state
        if state and not is_handled and datetime.now(UTC) - state.timestamp < _NEWS_FOR:
            handle_failure(client, flow_run, state)


def handle_failure(client: SyncPrefectClient, flow_run: FlowRun, state: State[Any]) -> None:
    assert flow_run.deployment_id is not None
    labels = client.read_deployment(flow_run.deployment_id).labels or {}
    notifier = notifier_for(client, flow_run.id, labels)
    with suppress(Outage):
        if run := outcomes.record_end(flow_run.id, state):
            notifier.settings = stored_settings(run, default=notifier.settings)
    notifier.announce(outcomes.outcome_of(state))
    mark_handled(client, flow_run.id)
