"""What a command starts before it calls a flow. Each part takes seconds, so all load at once."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from trainrelay.cli.console import Display
from trainrelay.errors import Outage
from trainrelay.flows.server import embedded_prefect
from trainrelay.flows.server.login_server import LoginServer
from trainrelay.process import fork_server
from trainrelay.process.gc_freeze import gc_frozen

log = logging.getLogger(__name__)


@contextmanager
def start_prefect(display: Display) -> Iterator[LoginServer | None]:
    """Start the fork server, and the embedded Prefect server unless PREFECT_API_URL is set."""
    log.info("starting")
    fork_server.start()
    with ExitStack() as stack:
        stack.callback(fork_server.stop)
        server = None
        if not os.environ.get("PREFECT_API_URL"):
            server = stack.enter_context(embedded_prefect.prefect_server())
            embedded_prefect.point_at(server)
        with gc_frozen():
            from trainrelay.flows.server import hosted_flow

        display.silence_libraries()
        stack.callback(hosted_flow.flush)
        yield server


def wait_for_prefect(server: LoginServer | None) -> None:
    from trainrelay.flows.server import hosted_flow

    if server:
        server.wait_until_ready()
    elif problem := hosted_flow.connection_error():
        raise Outage(f"cannot reach Prefect at {os.environ['PREFECT_API_URL']}: {problem}")
