"""Runs an embedded server behind the login. `listen` runs in the server's own process."""

import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from trainrelay import telemetry
from trainrelay.process.tether import Server

if TYPE_CHECKING:
    from starlette.types import ASGIApp

# Other users can read a process's arguments, but not its environment.
_TOKEN_VARIABLE = "TRAINRELAY_SERVER_TOKEN"


class LoginServer(Server):
    """Runs `module`, which must call `listen`. That serves on the socket `reserved`."""

    def __init__(
        self,
        name: str,
        module: str,
        environment: Mapping[str, str],
        reserved: socket.socket,
        log: Path,
        token: str,
    ) -> None:
        self.token = token
        environment = {**environment, **telemetry.OFF, _TOKEN_VARIABLE: token}
        port, descriptor = reserved.getsockname()[1], reserved.fileno()
        super().__init__(name, [module, str(descriptor)], environment, port, log, [descriptor])


def listen(app: "ASGIApp") -> None:
    import uvicorn

    from trainrelay.flows.server.login_middleware import LoginMiddleware

    app = LoginMiddleware(app, os.environ.pop(_TOKEN_VARIABLE))
    # An access log would hold the secret of each printed address that is opened.
    config = uvicorn.Config(app, log_level="error", access_log=False, timeout_graceful_shutdown=3)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
