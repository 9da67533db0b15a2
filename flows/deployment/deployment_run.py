"""What every run of a deployment does so that it needs nobody: heartbeats, the cap, its ending."""

import contextvars
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from inspect import Parameter, Signature
from typing import Any

from httpx import HTTPError
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.exceptions import Abort, Pause, TerminationSignal
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelled, Crashed

from trainrelay.errors import Interrupted, Outage, Superseded, UsageError
from trainrelay.flows import approval, links
from trainrelay.flows.deployment import (
    automations,
    forms,
    pause_button,
    recipe_bundle,
    recovery,
    scheduled_runs,
)
from trainrelay.flows.server import hosted_flow
from trainrelay.process import fork_server
from trainrelay.recipe.load import LoadedRecipe, load
from trainrelay.secrets import without_credentials

log = logging.getLogger(__name__)

RETRIES_LABEL = "trainrelay.retries"

served_recipe: str | None = None
"""Set in a process that `serve` started. It is no parameter, or a trigger could choose it."""


class DeploymentRun:
    def __init__(self) -> None:
        context = FlowRunContext.get()
        if context is None or context.flow_run is None or not context.flow_run.deployment_id:
            raise UsageError("this flow is for deployments; call trainrelay.flows.run instead")
        client: Any = context.client
        self.client: SyncPrefectClient = client
        self.flow_run: FlowRun = context.flow_run
        self.deployment = self.client.read_deployment(context.flow_run.deployment_id)
        # The deployment's own: whoever creates a flow run may choose that run's labels.
        self.labels: dict[str, Any] = self.deployment.labels or {}
        self._states = self.client.read_flow_run_states(self.flow_run.id)
        self._progress_unsaid = recovery.crashes(self._states) > 0
        # Not by `run_count`, which Prefect leaves as it is at a Resume.
        self.has_run_before = sum(state.is_running() for state in self._states) > 1

    def loaded(self, overrides: Sequence[str] = ()) -> LoadedRecipe:
        if served_recipe:
            return load(served_recipe, overrides)
        return recipe_bundle.download(self.labels, overrides)

    def begin(self) -> None:
        if not served_recipe:
            recipe_bundle.use_deployed_store(self.labels)
            with suppress(Outage):
                approval.reconcile(self.client)
            with suppress(HTTPError):  # a worker may be upgraded without a new `deploy`
                automations.upgrade(self.client)
        if self.has_run_before:
            end_dead_tasks(self.client, self.flow_run)
        elif self.flow_run.auto_scheduled:
            scheduled_runs.release_events(self.client, self.flow_run.id, self._states[0])
            if count := scheduled_runs.absorb(self.client, self.flow_run):
                log.info("this run stands in for %d more that the schedule had made due", count)
        # On a pool every crash is rescheduled, because an automation cannot tell progress.
        retries = int(self.labels[RETRIES_LABEL])
        ending = recovery.after_crash(self._states, forgiven(self.flow_run), retries)
        if ending.is_final():
            log.error("%s", ending.message)
            self.client.set_flow_run_state(self.flow_run.id, ending)
            links.reconcile(self.client)
            raise Abort(ending.message)

    def pinned_version(self, label: str, find: Callable[[], int]) -> int:
        """What `find` gave at the run's first start. An alias may move before the run resumes."""
        version = (self.flow_run.labels or {}).get(label) if self.has_run_before else None
        if not isinstance(version, int):
            self.client.update_flow_run_labels(self.flow_run.id, {label: (version := find())})
        return version

    def progressed(self) -> None:
        """A new checkpoint forgives the crashes so far."""

        def say() -> None:
            try:
                labels = {recovery.PROGRESS_LABEL: recovery.crashes(self._states)}
                self.client.update_flow_run_labels(self.flow_run.id, dict(labels))
            except HTTPError:
                self._progress_unsaid = True

        if self._progress_unsaid:
            self._progress_unsaid = False
            threading.Thread(target=contextvars.copy_context().run, args=[say], daemon=True).start()


def end_dead_tasks(client: SyncPrefectClient, flow_run: FlowRun, crashed: bool = True) -> None:
    """A task's own last record may still be on its way, and would lose against this one."""
    ending = Crashed if crashed else Cancelled
    running = {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
    for task in client.read_task_runs(
        flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [flow_run.id]}}),
        task_run_filter=TaskRunFilter.model_validate(running),
    ):
        client.set_task_run_state(task.id, ending(message="Its process ended."), True)


def forgiven(flow_run: FlowRun) -> int:
    count = (flow_run.labels or {}).get(recovery.PROGRESS_LABEL)
    return count if isinstance(count, int) else 0


def deployment_flow(
    work: Callable[[DeploymentRun, dict[str, Any]], dict[str, Any] | None],
) -> hosted_flow.HostedFlow[..., Any]:
    """`work` as the flow of a deployment. It is given the flow run's parameters, unchecked."""

    @wraps(work, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def body(**parameters: Any) -> Any:
        fork_server.start()
        # Remembered, because a quick Resume may start the next attempt while this one still saves.
        paused = threading.Event()
        try:
            with _heartbeats(), ExitStack() as stack:
                deployment_run = DeploymentRun()
                # `serve` watches its own runs, and a second signal would stop them unsaved.
                if not served_recipe:
                    client, id = deployment_run.client, deployment_run.flow_run.id
                    stack.enter_context(pause_button.stopping_when_paused(client, id, paused))
                deployment_run.begin()
                return work(deployment_run, parameters)
        except Superseded as error:
            # Both attempts are one flow run, and its state is the later attempt's to write.
            log.warning("%s", error)
            raise Abort(str(error)) from None
        except (Interrupted, Outage, HTTPError) as error:
            # None of these is the run's own fault, so it is recovered as after a crash.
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

    # Prefect hands a deployment's parameters only to a function that names each of them.
    fields = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in forms.FIELDS]
    body.__signature__ = Signature(fields)  # type: ignore[attr-defined]
    del body.__wrapped__
    made = hosted_flow.flow(body)
    made.on_crashed(_write_status)
    made.on_cancellation(_write_status)
    return made


def _was_asked_to_stop() -> bool:
    """By Cancel or Pause. A paused run is left so that Resume starts it again."""
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    with (
        suppress(HTTPError),
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0} if served_recipe else {}),
        get_client(sync_client=True) as client,
    ):
        paused = pause_button.notice_pause(client, context.flow_run.id)
        if not (states := client.read_flow_run_states(context.flow_run.id)):
            return False
        # The engine's last line in the log names this state.
        state = context.flow_run.state = states[-1]
        return paused or state.is_cancelling() or state.is_cancelled()
    return False


def _write_status(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """A worker calls this in a new process, once the flow's own has gone."""
    assert flow_run.deployment_id is not None
    with get_client(sync_client=True) as client, suppress(Outage):
        if not served_recipe:
            recipe_bundle.use_deployed_store(
                client.read_deployment(flow_run.deployment_id).labels or {}
            )
        links.reconcile(client, stopped=flow_run.id if state.is_cancelling() else None)


@contextmanager
def _heartbeats() -> Iterator[None]:
    """Prefect's own come every three minutes, by a setting of whatever machine runs the flow."""
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    resource = {
        "prefect.resource.id": f"prefect.flow-run.{context.flow_run.id}",
        "prefect.resource.name": context.flow_run.name,
    }
    over = threading.Event()

    def beat() -> None:
        while not over.wait(automations.HEARTBEAT_SECONDS):
            emit_event(automations.HEARTBEAT, resource)

    threading.Thread(target=contextvars.copy_context().run, args=[beat], daemon=True).start()
    try:
        yield
    finally:
        over.set()
