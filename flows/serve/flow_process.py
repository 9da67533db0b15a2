"""The process in which `serve` executes one flow run. It stops however `serve` ends."""

import logging
import os
import signal
import sys
import time
from contextlib import suppress
from uuid import UUID

from trainrelay.disk import dirs
from trainrelay.process import fork_server
from trainrelay.process.gc_freeze import gc_frozen
from trainrelay.process.tether import on_parent_exit, start_tethered

_GRACE_SECONDS = 300
"""How long a run may take to save and stop."""

_REPORT_SECONDS = 10
_STOP_NOTE = "serve.stopped"
# `serve` says once that Prefect is away. These would say it for every event, with a traceback.
_NOISY = ("FlowRunSuspendingObserver", "events.clients", "_internal")


class FlowProcess:
    def __init__(self, kind: str, recipe: str, flow_run: UUID, lock: int) -> None:
        """`lock` is a locked descriptor, which the process holds for as long as it lives."""
        (dirs.home() / _STOP_NOTE).unlink(missing_ok=True)
        self.flow_run = flow_run
        self._kill_at: float | None = None
        variables, server = fork_server.lend()
        options = {"stdout": sys.stderr, "env": os.environ | variables, "pass_fds": [lock, server]}
        self._process = start_tethered(__name__, kind, recipe, str(flow_run), **options)

    def stop(self, at_once: bool = False) -> None:
        """The first call asks it to save and stop. A call after the grace period kills it."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + _GRACE_SECONDS
            self._process.terminate()
        if at_once or time.monotonic() > self._kill_at:
            self._process.kill()

    def exit_code(self) -> int | None:
        if self._process.poll() is not None:
            self._process.communicate()
        return self._process.returncode


def note_stop(flow_run: UUID) -> None:
    """The note is on disk, because by now the Prefect server may have stopped too."""
    (dirs.home() / _STOP_NOTE).write_text(str(flow_run))


def stopped_with_serve(flow_run: UUID) -> bool:
    note = dirs.home() / _STOP_NOTE
    return note.exists() and note.read_text() == str(flow_run)


def _stop_without_serve(flow_run: UUID) -> None:
    with suppress(OSError):
        note_stop(flow_run)
    os.kill(os.getpid(), signal.SIGTERM)
    # Prefect's server may have gone with `serve`, and its client would try for minutes. The next
    # `serve` waits for this process, and tells Prefect itself.
    deadline = time.monotonic() + _GRACE_SECONDS
    while fork_server.has_children() and time.monotonic() < deadline:
        time.sleep(0.5)
    time.sleep(_REPORT_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def _execute(kind: str, recipe: str, id: UUID) -> None:
    on_parent_exit(lambda: _stop_without_serve(id))
    fork_server.start()  # This takes up the one that `serve` has lent.
    with gc_frozen():
        from prefect import get_client
        from prefect.exceptions import PrefectSignal
        from prefect.flow_engine import run_flow

        from trainrelay.flows import deployed
        from trainrelay.flows.deployment import deployment_run
        from trainrelay.flows.server import hosted_flow

    for name in _NOISY:
        logging.getLogger(f"prefect.{name}").setLevel(logging.CRITICAL)
    deployment_run.served_recipe = recipe
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(id)
    with suppress(PrefectSignal):
        run_flow(getattr(deployed, kind), flow_run, return_type="state")
    hosted_flow.flush()
    os._exit(0)  # the libraries take seconds to tear themselves down, and the next run waits


if __name__ == "__main__":
    _execute(sys.argv[1], sys.argv[2], UUID(sys.argv[3]))
