"""The web pages of the embedded stores, for `trainrelay ui` and `trainrelay serve`."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from trainrelay import places, telemetry
from trainrelay.cli.console import displayed
from trainrelay.cli.ending import Answer
from trainrelay.errors import TrainrelayError, UsageError
from trainrelay.flows import addresses
from trainrelay.flows.embedded import prefect_home, prefect_server
from trainrelay.process.tether import HOST, Server, reserve_port
from trainrelay.secrets import public_url
from trainrelay.store.mlflow_client import Connection

log = logging.getLogger(__name__)


class Taken(UsageError):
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
        self.servers: dict[str, Server] = {}

    def start(self) -> None:
        """Returns before they are ready."""
        try:
            self.enter_context(FileLock(prefect_home().parent / "pages.lock", timeout=0))
        except Timeout:
            raise Taken(
                f"another `trainrelay serve` or `trainrelay ui` is using {places.home()}; "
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
        return f"Prefect  {self.urls['prefect']}\nMLflow   {self.urls['mlflow']}"

    def _start(self, name: str) -> None:
        port = self.ports[name]
        starting = (
            prefect_server(True, port) if name == "prefect" else _mlflow(self.connection, port)
        )
        server = self.servers[name] = self.enter_context(starting)
        self.ports[name], self.urls[name] = server.port, server.url


def serve(prefect_port: int, mlflow_port: int) -> Answer:
    with ExitStack() as stack:
        pages = stack.enter_context(Pages(prefect_port, mlflow_port))
        try:
            pages.start()
        except Taken:
            pages.urls = {name: url or addresses.read()[name] for name, url in pages.urls.items()}
            return Answer(pages.urls, f"{pages.text()}\nAnother command is serving them already.")
        if not pages.servers:
            return Answer(pages.urls, pages.text())
        pages.wait_until_ready()
        running = stack.pop_all()

    def keep_serving() -> None:
        with running, displayed():
            while True:
                time.sleep(0.5)
                pages.keep_up()

    return Answer(pages.urls, f"{pages.text()}\nCtrl-C stops them.", then=keep_serving)


@contextmanager
def _mlflow(connection: Connection, port: int) -> Iterator[Server]:
    assert connection.home is not None
    with connection.to("create the store"), reserve_port(port) as reserved:
        port = reserved.getsockname()[1]
    command = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", connection.uri, "--no-serve-artifacts"]
    command += ["--default-artifact-root", (connection.home / "artifacts").as_uri()]
    environment = os.environ | telemetry.OFF | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = Server("MLflow", command, environment, port, connection.home / "mlflow.log")
    try:
        yield server
    finally:
        server.stop()
