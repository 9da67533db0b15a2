"""Starts the due runs of `serve` one at a time, and gives a run that has died its next state.

Prefect's own runner cancels its runs when it stops, gives up when the server is away, and forgets
its runs at a restart. This one keeps no queue of its own: each poll starts from Prefect's.
"""

import fcntl
import logging
import time
from collections.abc import Sequence
from typing import Any
from uuid import UUID, uuid4

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.states import Pending

from trainrelay.disk import dirs
from trainrelay.flows.deployment import pause_button, recovery, scheduled_runs
from trainrelay.flows.deployment.deployment_run import end_dead_tasks
from trainrelay.flows.deployment.deployments import Deployment
from trainrelay.flows.serve.flow_process import FlowProcess, note_stop, stopped_with_serve
from trainrelay.process import fork_server
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.store.local_files import write_durably

log = logging.getLogger(__name__)

_MAY_NEED_RECOVERY = {
    "operator": "or_",
    "type": {"any_": ["PENDING", "RUNNING", "CANCELLING", "CRASHED"]},
    "name": {"any_": [recovery.UNRESPONSIVE]},
}
_READY_SECONDS = 15
# A run that soon follows another, as after a crash, finds torch imported. A later one imports it
# anew, so that an idle `serve` holds little memory and picks up upgraded libraries.
_KEEP_FORK_SERVER_SECONDS = 60


class Dispatcher:
    def __init__(
        self,
        client: SyncPrefectClient,
        deployments: Sequence[Deployment],
        paths: dict[LoadedRecipe, str],
    ) -> None:
        """`paths` has the path or name of each recipe, because every run reads it anew."""
        self.running: FlowProcess | None = None
        self._client, self._paths = client, paths
        self._deployments: dict[UUID | None, Deployment] = {each.id: each for each in deployments}
        self._ids = [each.id for each in deployments]
        self._exit_codes: dict[UUID, int] = {}
        self._ready_at = -float("inf")
        self._busy_at = time.monotonic()
        # The host's name would not do, because a container changes it at each start.
        write_durably(dirs.make_home() / "serve.id", uuid4().hex.encode(), replace=False)
        self._serve_id = f"trainrelay-serve:{(dirs.home() / 'serve.id').read_text()}"
        self._lock = (dirs.home() / "serve.turn").open("a")

    def poll(self) -> None:
        self._reap()
        if self.running:
            self._busy_at = time.monotonic()
        elif time.monotonic() - self._busy_at > _KEEP_FORK_SERVER_SECONDS:
            fork_server.stop()
        if self.running and self._must_stop(self.running.flow_run):
            self.running.stop()
        if self._take_lock():
            self.recover_runs()
            self._report_ready()
            if self.running is None:
                self._start_next()

    def stop(self, at_once: bool) -> bool:
        """Have the run save and stop. Returns True once no process is left."""
        if self.running:
            note_stop(self.running.flow_run)
            self.running.stop(at_once)
            self._reap()
        return self.running is None

    def recover_runs(self) -> None:
        """Give each run whose process is gone its true state, and reschedule one that crashed."""
        if not self._take_lock():
            return
        for run in self._client.read_flow_runs(
            deployment_filter=DeploymentFilter.model_validate({"id": {"any_": self._ids}}),
            flow_run_filter=FlowRunFilter.model_validate({"state": _MAY_NEED_RECOVERY}),
        ):
            is_alive = self.running and self.running.flow_run == run.id
            if run.work_queue_id or is_alive or not (state := run.state):
                continue
            stopped, exit_code = stopped_with_serve(run.id), self._exit_codes.get(run.id)
            true_state = recovery.state_without_process(state, stopped, exit_code)
            if true_state and run.infrastructure_pid in (self._serve_id, None):
                end_dead_tasks(self._client, run.id, true_state)
                self._set_state(run, state := true_state)
            if state.is_crashed():
                history = self._client.read_flow_run_states(run.id)
                retries = self._deployments[run.deployment_id].loaded.recipe.train.retries
                forgiven = recovery.forgiven_crashes(run)
                self._set_state(run, recovery.state_after_crash(history, forgiven, retries))

    def _take_lock(self) -> bool:
        """Fails while the last run of a `serve` that was killed is still saving."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _reap(self) -> None:
        if self.running and (code := self.running.exit_code()) is not None:
            self._exit_codes, self.running = {self.running.flow_run: code}, None

    def _must_stop(self, flow_run: UUID) -> bool:
        try:
            state = self._client.read_flow_run(flow_run).state
        except ObjectNotFound:
            return True
        if state is None or state.is_cancelling() or state.is_cancelled() or state.is_crashed():
            return True
        return not state.is_running() and pause_button.notice_pause(self._client, flow_run)

    def _start_next(self) -> None:
        for run in scheduled_runs.read_due(self._client, self._ids):
            if run.work_queue_id:  # Its recipe has been deployed to a pool since.
                continue
            # Another `serve` may have been faster, or a concurrency limit may be full.
            if self._client.set_flow_run_state(run.id, Pending()).status == SetStateStatus.ACCEPT:
                self._client.update_flow_run(run.id, infrastructure_pid=self._serve_id)
                deployment = self._deployments[run.deployment_id]
                path = self._paths[deployment.loaded]
                self.running = FlowProcess(deployment.kind, path, run.id, self._lock.fileno())
                log.info("%s: starting %s", deployment.name, run.name)
                return

    def _report_ready(self) -> None:
        """Prefect shows a deployment as ready for as long as it gets this request."""
        if time.monotonic() - self._ready_at > _READY_SECONDS:
            self._client.get_scheduled_flow_runs_for_deployments(self._ids, limit=1)
            self._ready_at = time.monotonic()

    def _set_state(self, run: FlowRun, state: State[Any]) -> None:
        self._client.set_flow_run_state(run.id, state)
        name = self._deployments[run.deployment_id].name
        log.info("%s: %s is %s. %s", name, run.name, state.name, state.message)
