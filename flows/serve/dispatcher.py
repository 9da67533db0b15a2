"""The loop of `serve`: it starts due runs one at a time, and sees to each one's ending.

Prefect's own runner cancels its runs when it stops, gives up when the server is away, and forgets
the runs of its last life. This one keeps no queue of its own: each round starts from Prefect's.
"""

import fcntl
import logging
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, Pending, Scheduled

from trainrelay.disk import dirs
from trainrelay.flows.deployment import pause_button, recovery, scheduled_runs
from trainrelay.flows.deployment.automations import UNRESPONSIVE
from trainrelay.flows.deployment.deployment_run import end_dead_tasks, forgiven
from trainrelay.flows.deployment.deployments import Deployment
from trainrelay.flows.serve import flow_process
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.store.local_files import write_durably

log = logging.getLogger(__name__)

_UNSETTLED = {
    "operator": "or_",
    "type": {"any_": ["PENDING", "RUNNING", "CANCELLING", "CRASHED"]},
    "name": {"any_": [UNRESPONSIVE]},
}
_ALIVE_SECONDS = 15


@dataclass
class _Running:
    id: UUID
    process: subprocess.Popen[bytes]
    told_to_stop: float | None = None

    def stop(self) -> None:
        if self.told_to_stop is None:
            self.told_to_stop = time.monotonic()
            self.process.terminate()
        elif time.monotonic() - self.told_to_stop > flow_process.GRACE_SECONDS:
            self.process.kill()


def without_process(state: State[Any], stopped: bool, exit_code: int | None) -> State[Any] | None:
    """The true state of a run in `state` whose process is gone, or None if that is it."""
    if state.is_cancelling():
        return Cancelled(message="It was cancelled. Retry resumes it from its last checkpoint.")
    if not (state.is_pending() or state.is_running() or state.name == UNRESPONSIVE):
        return None
    if stopped:
        return Scheduled(name="Interrupted", message="It resumes when `trainrelay serve` is back.")
    if exit_code is None:
        return Crashed(message="Its process was lost, along with `trainrelay serve`.")
    if exit_code < 0:
        return Crashed(message=f"Its process was killed by signal {-exit_code}.")
    return Crashed(message=f"Its process ended early, with exit code {exit_code}.")


class Dispatcher:
    def __init__(
        self,
        client: SyncPrefectClient,
        deployments: Sequence[Deployment],
        recipes: Mapping[LoadedRecipe, str],
    ) -> None:
        """`recipes` has the path or name that each was loaded by. Every run reads it anew."""
        self.client, self.recipes = client, recipes
        self.deployments = {each.id: each for each in deployments}
        self.running: _Running | None = None
        self._exit_codes: dict[UUID, int] = {}
        self._seen_at = -float("inf")
        # Not the host's name, which a container changes at each start.
        write_durably(dirs.make_home() / "serve.id", uuid.uuid4().hex.encode(), replace=False)
        self._me = f"trainrelay-serve:{(dirs.home() / 'serve.id').read_text()}"
        self._turn = (dirs.home() / "serve.turn").open("a")

    def round(self) -> None:
        if self._has_turn():
            self._follow()
            self._settle()
            self._say_alive()
            if self.running is None:
                self._start_next()

    def stop(self, at_once: bool = False) -> bool:
        """Have the run save and stop. True once no process is left."""
        if self.running:
            flow_process.note_stop(self.running.id)
            self.running.stop()
            if at_once:
                self.running.process.kill()
            self._reap()
        return self.running is None

    def hand_back(self) -> None:
        """Once stopped, put the run back in the queue."""
        if self._has_turn():
            self._settle()

    def _has_turn(self) -> bool:
        """Not while the last run of a `serve` that was killed is still saving."""
        try:
            fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _reap(self) -> None:
        if self.running and (code := self.running.process.poll()) is not None:
            self._exit_codes = {self.running.id: code}
            self.running.process.communicate()
            self.running = None

    def _follow(self) -> None:
        self._reap()
        if self.running and self._must_stop(self.running.id):
            self.running.stop()

    def _must_stop(self, id: UUID) -> bool:
        try:
            state = self.client.read_flow_run(id).state
        except ObjectNotFound:
            return True
        if state is None or state.is_cancelling() or state.is_cancelled() or state.is_crashed():
            return True
        return not state.is_running() and pause_button.notice_pause(self.client, id)

    def _settle(self) -> None:
        for run in self.client.read_flow_runs(
            deployment_filter=DeploymentFilter.model_validate({"id": {"any_": self._ids}}),
            flow_run_filter=FlowRunFilter.model_validate({"state": _UNSETTLED}),
        ):
            if run.work_queue_id or not run.state or (self.running and self.running.id == run.id):
                continue
            state, mine = run.state, run.infrastructure_pid in (self._me, None)
            stopped = flow_process.stopped_with_serve(run.id)
            if mine and (true := without_process(state, stopped, self._exit_codes.get(run.id))):
                end_dead_tasks(self.client, run, true.is_crashed())
                self._set(run, state := true)
            if state.is_crashed():
                states = self.client.read_flow_run_states(run.id)
                retries = self._deployment_of(run).loaded.recipe.train.retries
                self._set(run, recovery.after_crash(states, forgiven(run), retries))

    def _start_next(self) -> None:
        for run in scheduled_runs.due(self.client, self._ids):
            if run.work_queue_id:  # it has been deployed to a pool since
                continue
            # Another `serve` may have been faster, or a concurrency limit may be full.
            if self.client.set_flow_run_state(run.id, Pending()).status == SetStateStatus.ACCEPT:
                self.client.update_flow_run(run.id, infrastructure_pid=self._me)
                deployment = self._deployment_of(run)
                recipe, turn = self.recipes[deployment.loaded], self._turn.fileno()
                self.running = _Running(
                    run.id, flow_process.start(deployment.kind, recipe, run.id, turn)
                )
                log.info("%s: starting %s", deployment.name, run.name)
                return

    def _say_alive(self) -> None:
        """It is by this request that Prefect shows a deployment as ready."""
        if time.monotonic() - self._seen_at > _ALIVE_SECONDS:
            self.client.get_scheduled_flow_runs_for_deployments(self._ids, limit=1)
            self._seen_at = time.monotonic()

    def _set(self, run: FlowRun, state: State[Any]) -> None:
        self.client.set_flow_run_state(run.id, state)
        name = self._deployment_of(run).name
        log.info("%s: %s is %s. %s", name, run.name, state.name, state.message)

    def _deployment_of(self, run: FlowRun) -> Deployment:
        assert run.deployment_id is not None
        return self.deployments[run.deployment_id]

    @property
    def _ids(self) -> list[UUID]:
        return list(self.deployments)
