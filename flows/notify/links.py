"""The pages that a notification leads to."""

from contextlib import suppress
from typing import Any

from trainrelay.errors import Outage
from trainrelay.flows.server import addresses
from trainrelay.secrets import public_url
from trainrelay.store.base import FLOW_RUN_URL_TAG, Run
from trainrelay.store.outage_retry import without_retry


def links_to(run: Run | None, flow_run_page: str | None) -> list[str]:
    """With neither a run nor a flow run, only MLflow's front page is left."""
    from trainrelay.store.mlflow.client import Connection  # The command line starts without it.

    connection = Connection.from_environment()
    server = addresses.read()["mlflow"] if connection.home else public_url(connection.uri)
    server = server.rstrip("/")
    mlflow_page = "" if flow_run_page else f"{server}/{addresses.MLFLOW_VIEW}"
    lines = []
    if run is not None:
        found: Any = without_retry(run)
        lines, mlflow_page = [f"Run {found.run_id}"], found.url(server)
        with suppress(Outage):
            flow_run_page = flow_run_page or found.info().tags.get(FLOW_RUN_URL_TAG)
    if flow_run_page:
        lines.append(f"Prefect: {flow_run_page}")
    if mlflow_page.startswith(("http://", "https://")):  # A database has no pages.
        lines.append(f"MLflow: {mlflow_page}")
    return lines
