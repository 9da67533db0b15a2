"""The Prefect and MLflow servers whose pages `trainrelay ui` and `trainrelay serve` show."""

import logging
import os
from contextlib import ExitStack
from typing import Any

from filelock import FileLock, Timeout

from trainrelay.disk import dirs
from trainrelay.errors import TrainrelayError, UsageError
from trainrelay.flows.server import addresses, login
from trainrelay.flows.server.embedded_mlflow import start_mlflow_server
from trainrelay.flows.server.embedded_prefect import prefect_server
from trainrelay.flows.server.login_server import LoginServer
from trainrelay.secrets import public_url
from trainrelay.store.mlflow.client import Connection

log = logging.getLogger(__name__)


class AlreadyServed(UsageError):
    """Another command serves this home."""


class UiServers(ExitStack):
    """Starts an embedded server for each store that the environment names no server for."""

    def __init__(self, prefect_port: int, mlflow_port: int) -> None:
        super().__init__()
        self._ports = {"prefect": prefect_port, "mlflow": mlflow_port}
        if not all(0 <= port < 1 << 16 for port in self._ports.values()):
            raise UsageError("a port is a number from 0 to 65535")
        self._connection = Connection.from_environment()
        self._external: dict[str, str] = {}
        if api := os.environ.get("PREFECT_API_URL", "").rstrip("/"):
            ui = os.environ.get("PREFECT_UI_URL") or api.removesuffix("/api")
            self._external["prefect"] = public_url(ui)
        if not self._connection.home:
            self._external["mlflow"] = public_url(self._connection.uri)
        self._token = login.read_token()
        self.started: dict[str, LoginServer] = {}

    def start(self) -> None:
        """Returns before the servers are ready."""
        try:
            # Another command may hold the lock for an instant, to see whether anything is served.
            self.enter_context(FileLock(addresses.lock_file(), timeout=1))
        except Timeout:
            raise AlreadyServed(
                f"another `trainrelay serve` or `trainrelay ui` is using {dirs.home()}; "
                "stop it, and name all recipes in one command"
            ) from None
        for name, port in self._ports.items():
            if name not in self._external:
                self._start(name, port)
        addresses.write({name: server.url for name, server in self.started.items()})

    def wait_until_ready(self) -> None:
        for server in self.started.values():
            server.wait_until_ready()

    def restart_dead(self) -> None:
        """Start a server that has died again, at the same address."""
        for name, server in list(self.started.items()):
            try:
                server.check_running()
            except TrainrelayError as error:
                log.warning("%s; starting it again", error)
                if self._start(name, server.port).port != server.port:
                    raise TrainrelayError(f"{error}, and its port has been taken") from None
                self.started[name].wait_until_ready()

    def as_text(self) -> str:
        """The addresses that log a browser in, for the person at the terminal."""
        shown = {
            name: f"{url}/?token={self._token}" if addresses.is_served(name, url) else url
            for name, url in self._urls().items()
        }
        is_page = shown["mlflow"].startswith(("http://", "https://"))
        view = addresses.MLFLOW_VIEW if is_page else ""
        return f"Prefect  {shown['prefect']}\nMLflow   {shown['mlflow']}{view}"

    def as_json(self) -> dict[str, Any]:
        """JSON is often kept, so it names the secret's file and does not hold the secret."""
        has_login = any(addresses.is_served(name, url) for name, url in self._urls().items())
        return self._urls() | {"token_file": str(login.token_file()) if has_login else None}

    def _urls(self) -> dict[str, str]:
        return addresses.read() | self._external

    def _start(self, name: str, port: int) -> LoginServer:
        if name == "prefect":
            server = self.enter_context(prefect_server(ui=True, port=port, token=self._token))
        else:
            server = start_mlflow_server(self._connection, port, self._token)
            self.callback(server.stop)
        self.started[name] = server
        return server
