"""MLflow's server over the embedded store. `mlflow server` cannot be put behind the login."""

import os

from trainrelay.flows.server.login_server import LoginServer, listen
from trainrelay.process.gc_freeze import gc_frozen
from trainrelay.process.tether import reserve_port
from trainrelay.store.mlflow.client import Connection

# `mlflow server` hands its options to its app in these variables.
_STORE, _ARTIFACTS = "_MLFLOW_SERVER_FILE_STORE", "_MLFLOW_SERVER_ARTIFACT_ROOT"


def start_mlflow_server(connection: Connection, port: int, token: str) -> LoginServer:
    """Starts the server on loopback, and returns before it is ready."""
    assert connection.home is not None
    environment = os.environ | {
        _STORE: connection.uri,
        _ARTIFACTS: (connection.home / "artifacts").as_uri(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    log = connection.home / "mlflow.log"
    with connection.to("create the store"):
        pass
    with reserve_port(port) as reserved:
        return LoginServer("MLflow", __name__, environment, reserved, log, token)


if __name__ == "__main__":
    with gc_frozen():
        from mlflow.server.fastapi_app import app
        from mlflow.server.handlers import initialize_backend_stores

        initialize_backend_stores(os.environ[_STORE], os.environ[_STORE], os.environ[_ARTIFACTS])
    listen(app)
