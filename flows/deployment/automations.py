"""The Prefect automations that act when no process of trainrelay's is left to do it."""

import glob
from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState, RunDeployment
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

from trainrelay.flows.deployment.failed_runs import RUN_FLOW
from trainrelay.flows.deployment.recovery import RECOVERING, UNRESPONSIVE

TAG = "trainrelay"
POOL_TAG = "trainrelay-pool"
"""`serve` reschedules its own runs. Those with this tag depend on an automation for it."""

HEARTBEAT = "prefect.flow-run.heartbeat"
HEARTBEAT_SECONDS = 15

_SILENCE = "Its heartbeats stopped. Is its machine gone?"
_NEVER_STARTED = "It was taken up, but its process never reported."
_ANYTHING = ["*"]
_LONGEST_WAIT_SECONDS = 365 * 24 * 3600


def _automation(
    name: str,
    tag: str,
    action: ChangeFlowRunState | RunDeployment,
    seconds: int,
    expect: Iterable[str],
    after: Iterable[str] = (),
    **trigger_changes: Any,
) -> AutomationCore:
    """It acts on an expected event. With `after`, it acts when no expected event follows."""
    trigger = EventTrigger.model_validate(
        {
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": _tagged(tag),
            "for_each": {"prefect.resource.id"},
            "after": {f"prefect.flow-run.{event}" for event in after},
            "expect": {f"prefect.flow-run.{event}" for event in expect},
            "posture": Posture.Proactive if after else Posture.Reactive,
            "within": timedelta(seconds=seconds),
        }
        | trigger_changes
    )
    description = "Made by trainrelay, which keeps your edits and makes it again if it is deleted."
    return AutomationCore(
        name=f"trainrelay: {name}", description=description, trigger=trigger, actions=[action]
    )


def _tagged(tag: str) -> dict[str, str]:
    return {"prefect.resource.id": f"prefect.tag.{tag}", "prefect.resource.role": "tag"}


def _set_state(state: StateType, name: str, message: str) -> ChangeFlowRunState:
    return ChangeFlowRunState(state=state, name=name, message=message, force=False)


# A run that is suspended is silent too, and Prefect may miss that: a last heartbeat can come after
# the state's event, and that event can be held back for 15 minutes. Prefect would crash a run in
# any state, but it pauses only one that is running.
_MARK_UNRESPONSIVE = _set_state(StateType.PAUSED, UNRESPONSIVE, _SILENCE)
_MARK_CRASHED = _set_state(StateType.CRASHED, "Crashed", _SILENCE)
_CRASH_UNRESPONSIVE = _automation("crash unresponsive runs", TAG, _MARK_CRASHED, 0, [UNRESPONSIVE])
_NOTICE_SILENCE = _automation(
    "notice lost heartbeats", TAG, _MARK_UNRESPONSIVE, 120, _ANYTHING, ["heartbeat"]
)
_MARK_LOST = _set_state(StateType.CRASHED, "Crashed", _NEVER_STARTED)
_FOR_EVERY_RUN = [
    _CRASH_UNRESPONSIVE,
    _NOTICE_SILENCE,
    _automation("notice lost starts", TAG, _MARK_LOST, 3600, _ANYTHING, ["Pending", "Submitting"]),
]

_RESCHEDULE = _set_state(StateType.SCHEDULED, RECOVERING, "It crashed, and will resume.")
_GIVE_UP = _set_state(StateType.FAILED, "Failed", "It keeps crashing. See the worker's log.")
_NOT_CRASHED = ["AwaitingRetry", "Scheduled", "Running", "Completed", "Failed", "Cancelled"]
_FOR_POOLS = [
    # It waits, because a worker reports a crash twice, and that would hit the new attempt.
    _automation("resume crashed runs", POOL_TAG, _RESCHEDULE, 30, _NOT_CRASHED, ["Crashed"]),
    # The flow counts its own crashes. This is for a process that never gets as far as the flow.
    _automation("end crash loops", POOL_TAG, _GIVE_UP, 3600, [RECOVERING], threshold=20),
]


def install(client: SyncPrefectClient, pooled: bool) -> None:
    for automation in _FOR_EVERY_RUN + (_FOR_POOLS if pooled else []):
        _create_if_missing(client, automation)
    upgrade(client)


def upgrade(client: SyncPrefectClient) -> None:
    """Correct the action that release 0.1.0 installed, and keep the user's edits of the rest."""
    for found in client.read_automations_by_name(_NOTICE_SILENCE.name):
        actions = [
            _MARK_UNRESPONSIVE if getattr(each, "state", None) == StateType.CRASHED else each
            for each in found.actions
        ]
        if actions != found.actions:
            _create_if_missing(client, _CRASH_UNRESPONSIVE)
            fields = found.model_dump(exclude={"owner_resource"}) | {"actions": actions}
            client.update_automation(found.id, AutomationCore.model_validate(fields))


def reconcile_after_cancel(client: SyncPrefectClient, name: str, deployment: UUID) -> None:
    """Run `deployment` when a pool's run of the recipe `name` has been suspended, and is ended."""
    automation = _automation(
        f"close the approvals of {name}",
        POOL_TAG,
        RunDeployment.model_validate({"deployment_id": deployment}),
        _LONGEST_WAIT_SECONDS,
        expect=["Cancelled", "Failed"],
        after=["Suspended"],
        posture=Posture.Reactive,
        match_related=[_tagged(POOL_TAG), _named("deployment", name)],
    )
    _create_for(client, deployment, automation)


def reconcile_after_failure(client: SyncPrefectClient, name: str, deployment: UUID) -> None:
    """Run `deployment` when a pool's run of the recipe `name` is Failed, whoever has set that."""
    automation = _automation(
        f"announce the failures of {name}",
        POOL_TAG,
        RunDeployment.model_validate({"deployment_id": deployment}),
        0,
        expect=["Failed"],
        match_related=[_tagged(POOL_TAG), _named("deployment", name), _named("flow", RUN_FLOW)],
    )
    _create_for(client, deployment, automation)


def _named(role: str, name: str) -> dict[str, str]:
    return {"prefect.resource.role": role, "prefect.resource.name": glob.escape(name)}


def _create_for(client: SyncPrefectClient, deployment: UUID, automation: AutomationCore) -> None:
    # Prefect deletes an automation along with its owner.
    automation.owner_resource = f"prefect.deployment.{deployment}"
    _create_if_missing(client, automation)


def _create_if_missing(client: SyncPrefectClient, automation: AutomationCore) -> None:
    if not client.read_automations_by_name(automation.name):
        client.create_automation(automation)
