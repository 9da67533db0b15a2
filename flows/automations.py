"""The Prefect automations that act where no process of trainrelay's is left to."""

from collections.abc import Iterable
from datetime import timedelta

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

from trainrelay.flows.recovery import RECOVERING

TAG = "trainrelay"
POOL_TAG = "trainrelay-pool"
"""`serve` reschedules its own runs. Those with this tag depend on an automation for it."""

HEARTBEAT = "prefect.flow-run.heartbeat"
HEARTBEAT_SECONDS = 15

_ANYTHING = ["*"]
_MOST_RECOVERIES_AN_HOUR = 20


def _automation(
    name: str,
    tag: str,
    change: ChangeFlowRunState,
    seconds: int,
    expect: Iterable[str],
    after: Iterable[str] = (),
    threshold: int = 1,
) -> AutomationCore:
    """With `after`, it acts if nothing expected follows; without, on `threshold` such events."""
    trigger = EventTrigger.model_validate(
        {
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": {
                "prefect.resource.id": f"prefect.tag.{tag}",
                "prefect.resource.role": "tag",
            },
            "for_each": {"prefect.resource.id"},
            "after": {f"prefect.flow-run.{event}" for event in after},
            "expect": {f"prefect.flow-run.{event}" for event in expect},
            "posture": Posture.Proactive if after else Posture.Reactive,
            "threshold": threshold,
            "within": timedelta(seconds=seconds),
        }
    )
    description = "Made by trainrelay, which keeps your edits and makes it again if it is deleted."
    return AutomationCore(
        name=f"trainrelay: {name}", description=description, trigger=trigger, actions=[change]
    )


def _to(state: StateType, name: str, message: str) -> ChangeFlowRunState:
    return ChangeFlowRunState(state=state, name=name, message=message, force=False)


def _for_all() -> list[AutomationCore]:
    silent = _to(StateType.CRASHED, "Crashed", "Its heartbeats stopped. Is its machine gone?")
    stuck = _to(StateType.CRASHED, "Crashed", "It was taken up, but its process never reported.")
    return [
        _automation("notice lost heartbeats", TAG, silent, 120, _ANYTHING, ["heartbeat"]),
        _automation("notice lost starts", TAG, stuck, 3600, _ANYTHING, ["Pending", "Submitting"]),
    ]


def _for_pools() -> list[AutomationCore]:
    again = _to(StateType.SCHEDULED, RECOVERING, "It crashed, and will resume.")
    # The flow counts its own crashes. This is for a process that never gets as far as the flow.
    given_up = _to(StateType.FAILED, "Failed", "It keeps crashing. See the worker's log.")
    others = ["AwaitingRetry", "Scheduled", "Running", "Completed", "Failed", "Cancelled"]
    limit = _MOST_RECOVERIES_AN_HOUR
    return [
        # Not at once: a worker reports one crash twice, and the second would hit the new attempt.
        _automation("resume crashed runs", POOL_TAG, again, 30, others, ["Crashed"]),
        _automation("end crash loops", POOL_TAG, given_up, 3600, [RECOVERING], threshold=limit),
    ]


def install(client: SyncPrefectClient, pooled: bool) -> None:
    for automation in _for_all() + (_for_pools() if pooled else []):
        if not client.read_automations_by_name(automation.name):
            client.create_automation(automation)
