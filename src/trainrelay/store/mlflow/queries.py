"""What the flows ask of MLflow beyond the `Store` protocol: links, curves and running runs."""

import math

from trainrelay.store.base import RunInfo
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.runs import MlflowRun, search_runs

Curve = list[tuple[int, float]]


def run_url(run: MlflowRun, server: str) -> str:
    return f"{server}/#/experiments/{run.experiment_id}/runs/{run.run_id}"


def curves(run: MlflowRun, most: int) -> dict[str, Curve]:
    """The finite points of the training loss, and then of the validation metrics."""
    names = sorted(name for name in run.logged() if name == "train/loss" or name.startswith("val/"))
    with run.connection.to("read the curves") as client:
        found = {name: client.get_metric_history(run.run_id, name) for name in names[:most]}
    return {
        name: sorted((point.step, point.value) for point in points if math.isfinite(point.value))
        for name, points in found.items()
    }


def find_running_runs(connection: Connection, tag: str) -> list[RunInfo]:
    """The runs that have `tag` and that MLflow's pages show as running."""
    if connection.is_empty:
        return []
    with connection.to("search for running runs") as client:
        return search_runs(client, f"attributes.status = 'RUNNING' AND tags.`{tag}` != ''")
