"""`trainrelay ui`."""

import time
from collections.abc import Iterator

from trainrelay.cli.console import console_display
from trainrelay.cli.options import Json, MlflowPort, PrefectPort
from trainrelay.cli.result import CommandResult


def ui(
    *, prefect_port: PrefectPort = 4200, mlflow_port: MlflowPort = 5000, json: Json = False
) -> Iterator[CommandResult]:
    from trainrelay.flows.server.ui_servers import AlreadyServed, UiServers

    with UiServers(prefect_port, mlflow_port) as servers:
        try:
            servers.start()
            note = "\nCtrl-C stops them." if servers.started else ""
        except AlreadyServed:
            note = "\nAnother command is serving them already."
        servers.wait_until_ready()
        yield CommandResult(servers.as_json(), servers.as_text() + note)
        with console_display():
            while servers.started:
                time.sleep(0.5)
                servers.restart_dead()
