"""The web pages of the embedded stores, for `trainrelay ui` and `trainrelay serve`."""

import logging
import os
import time
from contextlib import ExitStack
from typing import Any

from filelock import FileLock, Timeout

from trainrelay.cli.console import displayed
from trainrelay.cli.result import CommandResult
from trainrelay.disk import dirs
from trainrelay.errors import TrainrelayError, UsageError
from trainrelay.flows.server import addresses, login
from trainrelay.flows.server.embedded_mlflow import mlflow_server
from trainrelay.flows.server.embedded_prefect import prefect_server
from trainrelay.flows.server.login_server import LoginServer
from trainrelay.secrets import public_url
from trainrelay.store.mlflow.client import Connection

log = logging.getLogger(__name__)


class PortInUse(UsageError):
    pass


class Pages(ExitStack):
    """Starts a server for each store that the environment does not put on one."""

    def __init__(self, prefect_port: int, mlflow_port: int) -> None:
        super().__init__()
        self.ports = {"prefect": prefect_port, "mlflow": mlflow_port}
        if not all(0 <= port < 1 << 16 for port in self.ports.values()):
            raise UsageError("a port is a number from 0 to 65535")
        self.connection = Connection.from_environment()
        api = os.environ.get("PREFECT_API_URL", "").rstrip("/")
        self.urls = {
            "prefect": api
            and public_url(os.environ.get("PREFECT_UI_URL") or api.removesuffix("/api")),
            "mlflow": "" if self.connection.home else public_url(self.connection.uri),
        }
        self.servers: dict[str, LoginServer] = {}
        self.token = ""

    def start(self) -> None:
        """Returns before they are ready."""
        self.token = login.read_token()
        try:
            # Another command may hold it for an instant, to see whether anything is served.
            self.enter_context(FileLock(addresses.lock_file(), timeout=1))
        except Timeout:
            raise PortInUse(
                f"another `trainrelay serve` or `trainrelay ui` is using {dirs.home()}; "
                "stop it, and name all recipes in one command"
            ) from None
        for name in [name for name, url in self.urls.items() if not url]:
            self._start(name)
        addresses.write({name: server.url for name, server in self.servers.items()})

    def wait_until_ready(self) -> None:
        for server in self.servers.values():
            server.wait_until_ready()

    def keep_up(self) -> None:
        """Start again, at its address, a server that has died."""
        for name, server in list(self.servers.items()):
            try:
                server.check_running()
            except TrainrelayError as error:
                log.warning("%s; starting it again", error)
                self._start(name)
                if self.servers[name].port != server.port:
                    raise TrainrelayError(f"{error}, and its port has been taken") from None
                self.servers[name].wait_until_ready()

    def text(self) -> str:
        """For the person at the terminal: the addresses that log a browser in."""
        shown = self.urls | {name: f"{self.urls[name]}/?token={self.token}" for name in self._own()}
        return f"Prefect  {shown['prefect']}\nMLflow   {shown['mlflow']}"

    def described(self) -> dict[str, Any]:
        """For the JSON, which is often kept, and so holds no secret."""
        return self.urls | {"token_file": str(login.token_file()) if self._own() else None}

    def _own(self) -> list[str]:
        return [name for name, url in self.urls.items() if addresses.is_served(name, url)]

    def _start(self, name: str) -> None:
        if name == "prefect":
            starting = prefect_server(True, self.ports[name], self.token)
        else:
            starting = mlflow_server(self.connection, self.ports[name], self.token)
        server = self.servers[name] = self.enter_context(starting)
        self.ports[name], self.urls[name] = server.port, server.url


def serve(prefect_port: int, mlflow_port: int) -> CommandResult:
    with ExitStack() as stack:
        pages = stack.enter_context(Pages(prefect_port, mlflow_port))
        try:
            pages.start()
        except PortInUse:
            pages.urls = {name: url or addresses.read()[name] for name, url in pages.urls.items()}
            text = f"{pages.text()}\nAnother command is serving them already."
            return CommandResult(pages.described(), text)
        if not pages.servers:
            return CommandResult(pages.described(), pages.text())
        pages.wait_until_ready()
        running = stack.pop_all()

    def keep_serving() -> None:
        with running, displayed():
            while True:
                time.sleep(0.5)
                pages.keep_up()

    return CommandResult(
        pages.described(), f"{pages.text()}\nCtrl-C stops them.", then=keep_serving
    )
