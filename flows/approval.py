"""A promotion, which under `promote.approval` waits for a person's answer in Prefect's UI."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from prefect.context import FlowRunContext
from prefect.flow_runs import pause_flow_run, suspend_flow_run
from prefect.input import RunInput
from pydantic import Field

from trainrelay.flows import links
from trainrelay.registry.decision import Approval
from trainrelay.registry.launch import awaits_approval
from trainrelay.tasks import registry as tasks

log = logging.getLogger(__name__)

Decide = Callable[[Approval | None], dict[str, Any]]

_PAUSE_SECONDS = 365 * 24 * 3600


class Answer(RunInput):
    approve: Literal["yes", "no"] = Field(description="Whether this version may take the alias.")
    note: str = Field(default="", max_length=500, description="Stored with the decision.")


def settled(outcome: dict[str, Any], decide: Decide, retries: int) -> dict[str, Any]:
    """Ask for as long as `outcome` waits. The versions are scored again after each answer."""
    while awaits_approval(outcome):
        outcome = tasks.promote(partial(decide, _ask(outcome)), retries)
    return outcome


def _ask(outcome: dict[str, Any]) -> Approval:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    champion = outcome["awaits_approval"]["champion"]
    form = Answer.with_initial_data(description=tasks.comparison(outcome))
    # A suspended flow starts again from its top, and finds the answer by this key.
    key = f"promote-{outcome['version']}-over-{champion or 0}"
    # Suspending ends the process and frees the device, but only a deployment can start it again.
    if context.flow_run.deployment_id and not context.flow_run.parent_task_run_id:
        answer = suspend_flow_run(wait_for_input=form, timeout=None, key=key)
    else:
        hint = "; `trainrelay ui` serves that page" if links.is_pageless() else ""
        log.info("to answer, press Resume at %s%s", links.flow_run_page(), hint)
        answer = pause_flow_run(form, timeout=_PAUSE_SECONDS, poll_interval=1, key=key)
    assert isinstance(answer, Answer)
    return Approval(champion, answer.approve == "yes", answer.note)
