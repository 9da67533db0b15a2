"""Whether MLflow and Prefect answer. An embedded store that does not exist yet is not made."""

import os
import shutil
import tempfile

from trainrelay.disk import dirs
from trainrelay.doctor.finding import Finding
from trainrelay.errors import TrainrelayError, UsageError
from trainrelay.flows.server import embedded_prefect
from trainrelay.secrets import public_url

_LOW_BYTES = 1 << 30


def check_home() -> list[Finding]:
    if os.environ.get("MLFLOW_TRACKING_URI") and os.environ.get("PREFECT_API_URL"):
        return []
    folder, remedy = dirs.home(), "set TRAINRELAY_HOME to a writable folder with room"
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return [Finding("home", f"cannot write to {folder}: {error.strerror}", remedy)]
    free = shutil.disk_usage(existing).free
    text = f"{folder}, {free / 2**30:.3g} GiB free"
    return [Finding("home", text, remedy if free < _LOW_BYTES else None)]


def check_mlflow() -> list[Finding]:
    from trainrelay.store.mlflow.client import Connection

    connection = Connection.from_environment()
    if connection.is_empty:
        return [Finding("mlflow", "embedded; the first run creates it")]
    try:
        with connection.to("list the experiments") as client:
            client.search_experiments(max_results=1)
    except TrainrelayError as error:
        remedy = (
            "check MLFLOW_TRACKING_URI, the credentials and the server's --allowed-hosts, "
            "or unset it to use the embedded store"
        )
        if isinstance(error, UsageError):  # a copy that cannot be parted from its original
            remedy = "copy the home again, or set TRAINRELAY_HOME to the original"
        elif connection.home:
            remedy = "restore mlflow.db from a backup, or set TRAINRELAY_HOME to a new folder"
        return [Finding("mlflow", str(error), remedy)]
    return [Finding("mlflow", f"answers at {public_url(connection.uri)}")]


def check_prefect() -> list[Finding]:
    if url := os.environ.get("PREFECT_API_URL"):
        return [_check_prefect_server(public_url(url))]
    if not (dirs.home() / "prefect").exists():
        return [Finding("prefect", "embedded; the first run creates it")]
    try:
        with embedded_prefect.prefect_server() as server:
            server.wait_until_ready()
    except TrainrelayError as error:
        remedy = f"remove {dirs.home() / 'prefect'}; runs and versions are kept in MLflow"
        return [Finding("prefect", str(error), remedy)]
    return [Finding("prefect", "the embedded server starts and answers")]


def _check_prefect_server(shown: str) -> Finding:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            # Unlike the health check, this needs the credentials and the database.
            client.read_flows(limit=1)
    except Exception as error:
        cause = (str(error) or type(error).__name__).partition("\n")[0]
        remedy = (
            "check PREFECT_API_URL, which ends in /api, and PREFECT_API_AUTH_STRING or "
            "PREFECT_API_KEY, or unset it to use the embedded server"
        )
        return Finding("prefect", f"cannot reach {shown}: {cause}", remedy)
    return Finding("prefect", f"answers at {shown}")
