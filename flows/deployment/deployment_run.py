"""What every run of a deployment does to work unattended: heartbeats, crash limits and stops."""

import contextvars
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from inspect import Parameter, Signature
from typing import Any
from uuid import UUID

from httpx import HTTPError
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.exceptions import Abort, Pause, TerminationSignal
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelled, Crashed

from trainrelay.errors import Interrupted, Outage, Superseded, UsageError
from trainrelay.flows import approval, outcomes
from trainrelay.flows.deployment import (
    automations,
    drain,
    failed_runs,
    forms,
    job_environment,
    pause_button,
    recipe_bundle,
    recovery,
)
from trainrelay.flows.deployment.scheduled_runs import release_events, skip_missed
from trainrelay.flows.server import hosted_flow
from trainrelay.process import fork_server
from trainrelay.recipe.load import LoadedRecipe, load
from trainrelay.secrets import without_credentials

log = logging.getLogger(__name__)

RETRIES_LABEL = "trainrelay.retries"
# None of these is the run's own fault, so it is recovered as after a crash.
_RECOVERED = Interrupted, Outage, HTTPError

served_recipe: str | None = None
"""The recipe's path, if `serve` started this process. As a parameter, a trigger could choose it."""


class DeploymentRun:
    """The flow run of a deployment that this process executes."""

    def __init__(self) -> None:
        self.flow_run = _current_flow_run()
        context: Any = FlowRunContext.get()
        self.client: SyncPrefectClient = context.client
        self.deployment = self.client.read_deployment(context.flow_run.deployment_id)
        # The run's own labels would not do, because whoever creates a flow run may choose them.
        self.labels: dict[str, Any] = self.deployment.labels or {}
        self.notifier = failed_runs.notifier_for(self.client, self.flow_run.id, self.labels)
        self._states = self.client.read_flow_run_states(self.flow_run.id)
        self._must_note_progress = recovery.count_crashes(self._states) > 0
        # `run_count` cannot tell, because Prefect leaves it as it is at a Resume.
        self.has_run_before = sum(state.is_running() for state in self._states) > 1

    def loaded(self, overrides: Sequence[str] = ()) -> LoadedRecipe:
        if served_recipe:
            return load(served_recipe, overrides)
        return recipe_bundle.download(self.labels, overrides)

    def begin(self) -> None:
        """Clear up after earlier attempts, and end the flow run if it has crashed too often."""
        if self.has_run_before:
            end_dead_tasks(self.client, self.flow_run.id, Crashed())
        elif self.flow_run.auto_scheduled:
            release_events(self.client, self.flow_run.id, self._states[0])
            if count := skip_missed(self.client, self.flow_run):
                log.info("this run stands in for %d more that the schedule had made due", count)
        # On a pool every crash is rescheduled, because an automation cannot tell progress.
        forgiven, retries = recovery.forgiven_crashes(self.flow_run), self.labels[RETRIES_LABEL]
        state = recovery.state_after_crash(self._states, forgiven, int(retries))
        if state.is_final():
            log.error("%s", state.message)
            # The state comes last, because it starts an automation that would announce it too.
            if state.is_failed():
                failed_runs.handle_failure(self.client, self.flow_run, state)
            else:
                with suppress(Outage):
                    outcomes.record_end(self.flow_run.id, state)
            self.client.set_flow_run_state(self.flow_run.id, state)
            raise Abort(state.message)

    @contextmanager
    def announcing_failure(self) -> Iterator[None]:
        """An error after which the run is recovered is no failure yet."""
        try:
            with self.notifier.watching(but=_RECOVERED):
                yield
        except Exception as error:
            if not isinstance(error, (Superseded, *_RECOVERED)):
                with suppress(HTTPError):
                    failed_runs.mark_handled(self.client, self.flow_run.id)
            raise

    def pinned_version(self, label: str, find: Callable[[], int]) -> int:
        """What `find` gave at the run's first start. An alias may move before the run resumes."""
        version = (self.flow_run.labels or {}).get(label) if self.has_run_before else None
        if not isinstance(version, int):
            self.client.update_flow_run_labels(self.flow_run.id, {label: (version := find())})
        return version

    def progressed(self) -> None:
        """Note that a checkpoint was saved, after which the crashes so far no longer count."""
        if self._must_note_progress:
            self._must_note_progress = False
            _in_background(self._note_progress)

    def _note_progress(self) -> None:
        labels: Any = {recovery.PROGRESS_LABEL: recovery.count_crashes(self._states)}
        try:
            self.client.update_flow_run_labels(self.flow_run.id, labels)
        except HTTPError:
            self._must_note_progress = True


def end_dead_tasks(client: SyncPrefectClient, flow_run: UUID, flow_state: State[Any]) -> None:
    """End the tasks that a dead process left running, as crashed only if their flow run is.

    A task's own last record may still be on its way, and would lose against this one.
    """
    state = Crashed if flow_state.is_crashed() else Cancelled
    running = {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
    for task in client.read_task_runs(
        flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [flow_run]}}),
        task_run_filter=TaskRunFilter.model_validate(running),
    ):
        client.set_task_run_state(task.id, state(message="Its process ended."), force=True)


_Work = Callable[[DeploymentRun, dict[str, Any]], dict[str, Any] | None]


def deployment_flow(work: _Work) -> hosted_flow.HostedFlow[..., Any]:
    """`work` as the flow of a deployment. It is given the flow run's parameters, unchecked."""

    @wraps(work, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def body(**parameters: Any) -> Any:
        return _run_unattended(work, parameters)

    # Prefect hands a deployment's parameters only to a function that names each of them.
    fields = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in forms.FIELDS]
    body.__signature__ = Signature(fields)  # type: ignore[attr-defined]
    del body.__wrapped__
    made = hosted_flow.flow(body)
    made.on_crashed(_record_killed_runs)
    made.on_cancellation(_record_killed_runs)
    return made


def _run_unattended(work: _Work, parameters: dict[str, Any]) -> Any:
    job_environment.adopt()
    fork_server.start()
    # This is remembered, because a quick Resume may start the next attempt while this one saves.
    paused = threading.Event()
    try:
        with ExitStack() as stack:
            stack.callback((over := threading.Event()).set)
            _in_background(_send_heartbeats, _current_flow_run(), over)
            deployment_run = DeploymentRun()
            stack.enter_context(deployment_run.announcing_failure())
            # `serve` does all of this for its own runs. A second signal would stop them unsaved.
            if not served_recipe:
                stack.enter_context(drain.drainable())
                client, id = deployment_run.client, deployment_run.flow_run.id
                _in_background(pause_button.stop_when_paused, client, id, paused, over)
                recipe_bundle.use_deployed_store(deployment_run.labels)
                with suppress(Outage):
                    approval.reconcile(client)
                with suppress(HTTPError):
                    failed_runs.handle_failed_runs(client, [deployment_run.deployment.name])
                with suppress(HTTPError):  # A worker may be upgraded without a new `deploy`.
                    automations.upgrade(client)
            deployment_run.begin()
            return work(deployment_run, parameters)
    except Superseded as error:
        # Both attempts are one flow run, and only the later attempt may write its state.
        log.warning("%s", error)
        raise Abort(str(error)) from None
    except _RECOVERED as error:
        return Crashed(message=without_credentials(str(error)))
    except Pause:
        # Between two tasks, Prefect may act on a pause before anything here has seen it.
        _was_asked_to_stop()
        raise
    except TerminationSignal:
        # Prefect would call it a crash. Whoever sent the signal writes the true state.
        if _was_asked_to_stop() or paused.is_set() or served_recipe:
            raise Abort("stopped") from None
        raise


def _was_asked_to_stop() -> bool:
    """Whether Cancel or Pause was pressed. A paused run is left so that Resume starts it."""
    flow_run = _current_flow_run()
    with (
        suppress(HTTPError),
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0} if served_recipe else {}),
        get_client(sync_client=True) as client,
    ):
        paused = pause_button.notice_pause(client, flow_run.id)
        if not (states := client.read_flow_run_states(flow_run.id)):
            return False
        # The engine's last line in the log names this state.
        state = flow_run.state = states[-1]
        return paused or state.is_cancelling() or state.is_cancelled()
    return False


def _record_killed_runs(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """A worker calls this in a new process, once the flow's own has gone."""
    assert flow_run.deployment_id is not None
    job_environment.adopt()
    with get_client(sync_client=True) as client, suppress(Outage):
        if not served_recipe:
            labels = client.read_deployment(flow_run.deployment_id).labels
            recipe_bundle.use_deployed_store(labels or {})
        outcomes.record_killed_runs(client, stopped=flow_run.id if state.is_cancelling() else None)


def _send_heartbeats(flow_run: FlowRun, over: threading.Event) -> None:
    """Prefect's own heartbeats are three minutes apart, by a setting of the worker's machine."""
    id = f"prefect.flow-run.{flow_run.id}"
    resource = {"prefect.resource.id": id, "prefect.resource.name": flow_run.name}
    while not over.wait(automations.HEARTBEAT_SECONDS):
        emit_event(automations.HEARTBEAT, resource)


def _current_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    if context is None or context.flow_run is None or not context.flow_run.deployment_id:
        raise UsageError("this flow is for deployments; call trainrelay.flows.run instead")
    return context.flow_run


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[function, *arguments], daemon=True).start()
