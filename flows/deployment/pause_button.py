"""The Pause button. Prefect only marks the flow run, and would let its task go on to the end."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from threading import Event
from typing import Any
from uuid import UUID

from httpx import HTTPError
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import State
from prefect.exceptions import PrefectException
from prefect.states import Suspended

from trainrelay.flows.deployment.recovery import UNRESPONSIVE

_POLL_SECONDS = 2
_UNTIL_RESUME = "It saves, stops and waits for Resume, with no time limit."


def was_paused(states: Sequence[State[Any]]) -> bool:
    """Whether someone has paused the flow run since it was last started, whatever came next.

    A pause that asks for an answer does not count, because the run made it for an approval.
    """
    since = takewhile(lambda each: not (each.is_pending() or each.is_running()), reversed(states))
    return any(
        each.is_paused() and each.name != UNRESPONSIVE and not each.state_details.run_input_keyset
        for each in since
    )


def notice_pause(client: SyncPrefectClient, flow_run: UUID) -> bool:
    """Whether the run is to stop for a pause, which is then made to last until Resume.

    Prefect fails a paused run at the timeout of its dialog, and after a plain Paused, Resume would
    count on the process that is about to stop.
    """
    states = client.read_flow_run_states(flow_run)
    if not was_paused(states):
        return False
    details = states[-1].state_details
    if states[-1].is_paused() and (details.pause_timeout or not details.pause_reschedule):
        client.set_flow_run_state(flow_run, Suspended(message=_UNTIL_RESUME), force=True)
    return True


def stop_when_paused(client: SyncPrefectClient, flow_run: UUID, paused: Event, over: Event) -> None:
    """Until `over`, a pause sets `paused` and sends this process SIGTERM, so it saves and stops."""
    while not over.wait(_POLL_SECONDS):
        with suppress(HTTPError, PrefectException):
            if notice_pause(client, flow_run) and not over.is_set():
                paused.set()
                os.kill(os.getpid(), signal.SIGTERM)
                return
