"""The pages that a notification leads to."""

from contextlib import suppress
from typing import Any

from trainrelay.errors import Outage
from trainrelay.flows.server import addresses
from trainrelay.secrets import public_url
from trainrelay.store.base import Run
from trainrelay.store.outage_retry import without_retry

_FLOW_RUN_URL_TAG = "trainrelay.flow_run_url"


def links_to(run: Run | None, flow_run_page: str | None) -> list[str]:
    """With neither a run nor a flow run, only MLflow's front page is left."""
    from trainrelay.store.mlflow.client import Connection  # The command line starts without it.

    connection = Connection.from_environment()
    server = addresses.read()["mlflow"] if connection.home else public_url(connection.uri)
    mlflow_page = server if server.startswith(("http://", "https://")) else None
    lines = []
    if run is not None:
        found: Any = without_retry(run)
        lines.append(f"Run {found.run_id}")
        mlflow_page = mlflow_page and found.url(mlflow_page.rstrip("/"))
        with suppress(Outage):
            flow_run_page = flow_run_page or found.info().tags.get(_FLOW_RUN_URL_TAG)
    pages = {"Prefect": flow_run_page, "MLflow": mlflow_page if run or not flow_run_page else None}
    return lines + [f"{name}: {page}" for name, page in pages.items() if page]
