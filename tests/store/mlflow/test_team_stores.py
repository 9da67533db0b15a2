"""Stores that a team shares: where they keep files, and the names that Databricks takes."""

import os
from types import SimpleNamespace

import psutil
import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType

from trainrelay.errors import UsageError
from trainrelay.flows.deployment.work_pool import store_addresses
from trainrelay.store.lookup import default_store
from trainrelay.store.status import RunOutcome, record_outcome

pytestmark = pytest.mark.xdist_group("servers")


def test_deploy_refuses_a_database_whose_files_stay_on_one_disk(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", cluster.database)
    for pool in ("process", "docker"):
        with pytest.raises(UsageError, match="no other machine could resume the run"):
            store_addresses("on-a-disk", pool)

    # The refusal has not fixed the experiment's place, so its advice can be followed.
    MlflowClient(cluster.database).create_experiment("on-a-disk", "s3://bucket/on-a-disk")
    assert store_addresses("on-a-disk", "docker") == [cluster.database, "s3://bucket/on-a-disk"]

    mounts = {"/": "ext4", str(tmp_path.resolve()): "nfs4"}
    partitions = [SimpleNamespace(mountpoint=at, fstype=kind) for at, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    assert store_addresses("on-a-mount", "process")
    with pytest.raises(UsageError):
        store_addresses("on-a-mount", "docker")


@pytest.mark.parametrize(("kind", "root"), [("direct", "s3://"), ("proxied", "mlflow-artifacts:")])
def test_deploy_takes_a_server_whose_files_every_machine_reaches(use, kind, root):
    use(kind)
    assert store_addresses("reachable", "kubernetes")[1].startswith(root)


def test_every_experiment_on_databricks_is_a_path_and_none_is_deleted(use, monkeypatch):
    """MLflow's client for Databricks, against an ordinary server."""
    server = use("direct").connection.uri
    client = MlflowClient(server)
    before = {each.name for each in client.search_experiments(ViewType.ALL)}
    settings = {"HOST": server, "TOKEN": "only-for-tests", "CONFIG_FILE": os.devnull}
    for name, value in settings.items():
        monkeypatch.setenv(f"DATABRICKS_{name}", value)
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    monkeypatch.setenv("TRAINRELAY_DATABRICKS_FOLDER", "/Users/ml/")

    store = default_store()
    run = store.open("churn", "night-1")
    record_outcome(run, RunOutcome("finished"))

    assert store.open("churn", "night-1").run_id == run.run_id
    assert store.last_finished("churn").run_id == run.run_id
    assert store.names() == [each.name for each in store.search()] == ["churn"]
    made = [each for each in client.search_experiments(ViewType.ALL) if each.name not in before]
    assert len(made) == 3
    assert all(each.name.startswith("/Users/ml/") for each in made)
    assert {each.lifecycle_stage for each in made} == {"active"}
