"""What pages and watchers ask of MLflow, beyond the store's interface."""

import math

from trainrelay.store.base import LEDGER_TAG, RunInfo
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.runs import MlflowRun

Curve = list[tuple[int, float]]


def page_of(run: MlflowRun, server: str) -> str:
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


def shown_as_running(connection: Connection, tag: str) -> list[RunInfo]:
    """The runs that have `tag` and that MLflow's pages show as running, with no records."""
    if connection.is_empty:
        return []
    with connection.to("search for running runs") as client:
        experiments = client.search_experiments(filter_string=f"tags.`{LEDGER_TAG}` != ''")
        names = {each.experiment_id: each.name for each in experiments}
        query = f"attributes.status = 'RUNNING' AND tags.`{tag}` != ''"
        runs = client.search_runs(list(names), query) if names else []
    return [
        RunInfo(
            run.info.run_id,
            names[run.info.experiment_id],
            run.info.start_time / 1000,
            {},
            run.data.tags,
        )
        for run in runs
    ]
