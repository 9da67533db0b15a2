"""`trainrelay ui`: the web pages of the embedded stores."""

import os
import time
from contextlib import ExitStack

from trainrelay import telemetry
from trainrelay.cli.ending import Answer
from trainrelay.errors import UsageError
from trainrelay.flows.embedded import prefect_server
from trainrelay.process.tether import HOST, Server, reserve_port
from trainrelay.secrets import without_credentials
from trainrelay.store.mlflow_client import Connection


def serve(prefect_port: int, mlflow_port: int) -> Answer:
    """A store that the environment puts on a server has its pages there."""
    if not all(0 <= port < 1 << 16 for port in (prefect_port, mlflow_port)):
        raise UsageError("a port is a number from 0 to 65535")
    connection = Connection.from_environment()
    urls = {
        "prefect": os.environ.get("PREFECT_API_URL", "").removesuffix("/api"),
        "mlflow": connection.uri,
    }
    servers: dict[str, Server] = {}
    with ExitStack() as stack:
        if not urls["prefect"]:
            servers["prefect"] = stack.enter_context(prefect_server(ui=True, port=prefect_port))
        if connection.home:
            servers["mlflow"] = _mlflow_server(connection, mlflow_port)
            stack.callback(servers["mlflow"].stop)
        for name, server in servers.items():
            server.wait_until_ready()
            urls[name] = server.url
        running = stack.pop_all()

    def keep_serving() -> None:
        with running:
            while servers:
                time.sleep(0.5)
                for server in servers.values():
                    server.check_running()

    urls = {name: without_credentials(url) for name, url in urls.items()}
    text = f"Prefect  {urls['prefect']}\nMLflow   {urls['mlflow']}"
    return Answer(urls, text + ("\nCtrl-C stops them." if servers else ""), then=keep_serving)


def _mlflow_server(connection: Connection, port: int) -> Server:
    assert connection.home is not None
    with connection.to("create the store"), reserve_port(port) as reserved:
        port = reserved.getsockname()[1]
    command = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", connection.uri, "--no-serve-artifacts"]
    command += ["--default-artifact-root", (connection.home / "artifacts").as_uri()]
    environment = os.environ | telemetry.OFF | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return Server("MLflow", command, environment, port, connection.home / "mlflow.log")
