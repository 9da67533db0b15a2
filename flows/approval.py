"""A promotion, which under `promote.approval` waits for a person's answer in Prefect's UI."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal
from uuid import UUID

from httpx import HTTPError
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, ObjectNotFound
from prefect.flow_runs import suspend_flow_run
from prefect.input import RunInput, keyset_from_paused_state, read_flow_run_input
from prefect.states import Cancelled, Paused
from pydantic import Field

from trainrelay.errors import Outage
from trainrelay.flows import links
from trainrelay.flows.notify.decisions import announce_decision
from trainrelay.recipe.sections.notify import NotifyConfig
from trainrelay.registry.approval_requests import (
    ApprovalRequest,
    all_requests,
    close_request,
    open_request,
)
from trainrelay.registry.decision import as_cancelled
from trainrelay.registry.request import Approval, PromotionRequest, PromotionResult
from trainrelay.runs.lifecycle import FIRST_CONTACT_SECONDS
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.outage_retry import OutageRetry
from trainrelay.tasks import page
from trainrelay.tasks.decision_page import comparison_markdown
from trainrelay.tasks.pipeline_tasks import promote

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_CANCELLED = "approval was cancelled"


class ApprovalInput(RunInput):
    approve: Literal["yes", "no"] = Field(description="Whether this version may take the alias.")
    note: str = Field(default="", max_length=500, description="Stored with the decision.")


def wait_for_approval(
    request: PromotionRequest, result: PromotionResult, notify: NotifyConfig | None = None
) -> PromotionResult:
    """Ask until the promotion is decided. The versions are scored again after each answer."""
    if not result.awaits_approval:
        return result
    context: Any = FlowRunContext.get()
    client, flow_run = context.client, context.flow_run
    model = RegisteredModel(Connection.from_environment(), result.model)
    question = ApprovalRequest(result.alias, str(flow_run.id), str(flow_run.flow_id))
    OutageRetry(FIRST_CONTACT_SECONDS)(open_request, model, result.version, question)
    try:
        while result.awaits_approval:
            result = promote(request, _ask(client, flow_run, result))
            announce_decision(request, result, links.flow_run_page(), notify)
    finally:
        # A deployment's run may come back to the question. If it does not, `reconcile` sees it.
        if not (result.awaits_approval and flow_run.deployment_id):
            with suppress(Outage):
                close_request(model, result.version, question)
            if result.awaits_approval:
                page.report("promotion", "", _as_cancelled(comparison_markdown(result)), _CANCELLED)
    return result


def reconcile(client: SyncPrefectClient) -> None:
    """Close the requests of ended flow runs. A suspended one has no process to hear of a Cancel."""
    requests = all_requests(Connection.from_environment())
    # One query finds those that still wait, of which a year of nightly runs may leave hundreds.
    paused = _paused_flow_runs(client, [request.flow_run for *_, request in requests])
    for model, version, request in requests:
        if request.flow_run not in paused and _has_ended(client, request):
            _correct_page(client, request)
            close_request(model, version, request)


def find_open_question(states: Sequence[State[Any]], key: str) -> dict[str, str] | None:
    """The keys of the answer to the question `key`, if the run has asked it and not acted on it.

    Prefect forgets at a crash that it has asked, and remembers it through a Cancel and a Retry.
    """
    for state in reversed(states):
        if state.is_completed() or state.is_cancelled():
            break
        if (state.state_details.pause_key or "").partition("-at-")[0] == key:
            keyset: dict[str, str] | None = state.state_details.run_input_keyset
            return keyset
    return None


def _ask(client: SyncPrefectClient, flow_run: FlowRun, result: PromotionResult) -> Approval:
    key = f"promote-{result.version}-over-{result.champion or 0}"
    # A suspended flow starts again from its top, and finds the answer here.
    states = client.read_flow_run_states(flow_run.id)
    if (asked := find_open_question(states, key)) and (
        given := read_flow_run_input(asked["response"])
    ):
        answer = ApprovalInput.model_validate(given)
    else:
        form = ApprovalInput.with_initial_data(description=comparison_markdown(result))
        key += f"-at-{len(states)}"
        # Suspending ends the process and frees the device, but only a deployment starts it again.
        if flow_run.deployment_id and not flow_run.parent_task_run_id:
            answer = suspend_flow_run(wait_for_input=form, timeout=None, key=key)
        else:
            answer = _pause_for_answer(client, flow_run.id, form, key)
    return Approval(result.champion, answer.approve == "yes", answer.note)


def _pause_for_answer(
    client: SyncPrefectClient, flow_run: UUID, form: type[ApprovalInput], key: str
) -> ApprovalInput:
    """As `pause_flow_run`, which would go on waiting after a Cancel."""
    state: State[Any] = Paused(pause_key=key)
    keyset: Any = keyset_from_paused_state(state)
    state.state_details.run_input_keyset = keyset
    client.set_flow_run_state(flow_run, state)
    form.save(keyset)
    hint = "; `trainrelay ui` serves that page" if links.server_has_no_ui() else ""
    log.info("to answer, press Resume at %s%s", links.flow_run_page(), hint)
    while state.is_paused():
        time.sleep(_POLL_SECONDS)
        with suppress(HTTPError):  # a server may restart in the days that a person takes
            state = client.read_flow_run(flow_run).state or state
    if state.is_running():
        return form.model_validate(read_flow_run_input(keyset["response"]))
    if state.is_cancelling():
        client.set_flow_run_state(flow_run, Cancelled())
    raise Abort("the request for approval was cancelled in Prefect")


def _paused_flow_runs(client: SyncPrefectClient, ids: list[str]) -> set[str]:
    wanted = {"id": {"any_": ids}, "state": {"type": {"any_": ["PAUSED"]}}}
    query = FlowRunFilter.model_validate(wanted)
    return {str(each.id) for each in client.read_flow_runs(flow_run_filter=query)} if ids else set()


def _has_ended(client: SyncPrefectClient, request: ApprovalRequest) -> bool:
    try:
        flow_run = client.read_flow_run(UUID(request.flow_run))
    except ObjectNotFound:
        its_flow = FlowFilter.model_validate({"id": {"any_": [request.flow]}})
        return bool(client.read_flows(flow_filter=its_flow))
    state = flow_run.state
    recovers = state and state.is_crashed() and flow_run.deployment_id
    return bool(state and state.is_final() and not recovers)


def _correct_page(client: SyncPrefectClient, request: ApprovalRequest) -> None:
    wanted = {"flow_run_id": {"any_": [request.flow_run]}, "key": {"any_": ["promotion"]}}
    for found in client.read_artifacts(artifact_filter=ArtifactFilter.model_validate(wanted)):
        client.update_artifact(
            found.id, ArtifactUpdate(data=_as_cancelled(str(found.data)), description=_CANCELLED)
        )


def _as_cancelled(comparison: str) -> str:
    return as_cancelled(comparison).replace(" may become the ", " did not become the ", 1)
