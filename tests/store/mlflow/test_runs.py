"""What is particular to runs in MLflow: the ledger, what users do in the UI, and a new database."""

import json
import os
import subprocess
import sys

import pytest
from mlflow import MlflowClient

from trainrelay.errors import Outage, UsageError
from trainrelay.runs.journal.log import read_log, storing_log
from trainrelay.store.base import LEDGER_TAG, NAME_TAG, DataInput
from trainrelay.store.lookup import default_store
from trainrelay.store.status import RunOutcome, record_outcome

# One process is killed in the middle of MLflow's migrations, and then four start at once.
RACE = """
import multiprocessing, os, signal

import mlflow.store.tracking.sqlalchemy_store, sqlalchemy

from trainrelay.store.lookup import default_store

def killed():
    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
    def kill(connection, cursor, statement, *_):
        if "CREATE TABLE _alembic_tmp" in statement:
            os.kill(os.getpid(), signal.SIGKILL)

    default_store().open("name", "lost")

def racer(id):
    barrier.wait()
    run = default_store().open("name", id)
    run.files.put("file", id.encode())
    return run.run_id

fork = multiprocessing.get_context("fork")
victim, barrier = fork.Process(target=killed), fork.Barrier(4)
victim.start()
victim.join()
assert victim.exitcode == -signal.SIGKILL
with fork.Pool(4) as pool:
    print(*pool.map(racer, ["a", "a", "b", "c"], 1))
"""


@pytest.fixture
def client(mlflow_store):
    return MlflowClient(mlflow_store.connection.uri)


def test_a_new_database_survives_a_kill_and_four_starts_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINRELAY_HOME", "new é?#%41")
    monkeypatch.chdir(tmp_path)
    assert default_store().search() == []
    assert not os.listdir(tmp_path)  # noqa: PTH208

    raced = subprocess.run([sys.executable, "-c", RACE], capture_output=True, text=True)

    assert raced.returncode == 0, raced.stderr
    store, ids = default_store(), raced.stdout.split()
    monkeypatch.chdir("/")
    found = {each.run_id: store.run(each).files.get("file") for each in store.search()}
    assert found == dict(zip(ids, [b"a", b"a", b"b", b"c"], strict=True))
    assert len(found) == 3


def test_an_sqlite_file_of_the_users_choice_is_guarded_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///new/my.db?timeout=30")
    monkeypatch.chdir(tmp_path)
    connection = default_store().connection

    assert connection.uri == f"sqlite:///{tmp_path}/new/my.db?timeout=30"
    assert connection.is_empty


def test_the_embedded_store_keeps_its_artifacts_in_its_home(use, tmp_path):
    use("sqlite").open("../name", "id").files.put("file", b"")

    (file,) = tmp_path.rglob("file")
    assert file.is_relative_to(tmp_path / "home" / "artifacts")
    assert [each.name for each in tmp_path.iterdir()] == ["home"]


def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path, monkeypatch):
    (tmp_path / "mlflow.db").write_text("not a database " * 100)
    monkeypatch.setenv("TRAINRELAY_HOME", str(tmp_path))

    with pytest.raises(Outage, match=r"mlflow\.db.*file is not a database"):
        default_store().search()
    assert (tmp_path / "mlflow.db").read_text().startswith("not a database")


def test_a_deleted_ledger_still_binds_its_ids(mlflow_store, client, name):
    run = mlflow_store.open(name, "id")
    mlflow_store.ledger(name).files.put("file", b"kept")
    client.delete_run(client.get_experiment_by_name(name).tags[LEDGER_TAG])

    assert mlflow_store.ledger(name).files.get("file") == b"kept"
    assert mlflow_store.open(name, "id").run_id == run.run_id
    assert mlflow_store.open(name, "other").run_id != run.run_id


def test_what_was_deleted_is_never_started_again_in_silence(mlflow_store, client, name):
    run = mlflow_store.open(name, name)

    client.delete_run(run.run_id)
    assert mlflow_store.search(name) == []
    with pytest.raises(UsageError, match=f"the run with id {name} was deleted"):
        mlflow_store.open(name, name)

    client.delete_experiment(run.experiment_id)
    with pytest.raises(UsageError, match=f"the experiment {name} was deleted"):
        mlflow_store.open(name, "other")


def test_a_run_that_was_purged_is_said_to_be_deleted(use):
    store = use("sqlite")
    run = store.open("name", "id")
    MlflowClient(store.connection.uri)._tracking_client.store._hard_delete_run(run.run_id)

    with pytest.raises(UsageError, match="was deleted"):
        store.open("name", "id")


def test_an_experiment_of_the_users_own_is_shared(mlflow_store, client, name, tmp_path):
    theirs = client.create_run(client.create_experiment(name, tmp_path.as_uri())).info

    run = mlflow_store.open(name, "id")

    assert run.experiment_id == theirs.experiment_id
    assert mlflow_store.search(theirs.run_id) == []


def test_mlflows_pages_show_the_status_and_the_settings(mlflow_store, client, name):
    run = mlflow_store.open(name, "id")
    run.set_parameters({"train.lr": "1", "acc@1": "x" * 7000})
    run.set_parameters({"train.lr": "2", "new": json.dumps([3])})
    shown = {}
    for status in ("finished", "running", "interrupted", "refused", "failed"):
        record_outcome(run, RunOutcome(status))
        shown[status] = client.get_run(run.run_id).info.status

    assert list(shown.values()) == ["FINISHED", "RUNNING", "KILLED", "FAILED", "FAILED"]
    parameters = client.get_run(run.run_id).data.params
    assert parameters == {"train.lr": "1", "acc_1": "x" * 6000, "new": "[3]"}


def test_a_lost_race_is_noticed_where_logging_is_asynchronous(mlflow_store, name, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")
    run = mlflow_store.open(name, "id")

    assert [run.record("key", token) for token in ("first", "second")] == ["first", "first"]


def test_the_ledger_is_in_no_list_of_the_users_and_comes_back_with_its_experiment(
    mlflow_store, client, name
):
    run, ledger = mlflow_store.open(name, "id"), mlflow_store.ledger(name)
    assert [each.info.run_id for each in client.search_runs([run.experiment_id])] == [run.run_id]

    client.delete_experiment(ledger.experiment_id)
    assert mlflow_store.open(name, "other").run_id != run.run_id
    assert mlflow_store.ledger(name).run_id == ledger.run_id


def test_ids_stay_bound_after_their_ledger_was_purged(use):
    store = use("sqlite")
    run = store.open("name", "id")
    tracking = MlflowClient(store.connection.uri)._tracking_client.store
    tracking._hard_delete_run(store.ledger("name").run_id)

    assert store.open("name", "id").run_id == run.run_id
    assert store.open("name", "other").run_id == store.open("name", "other").run_id != run.run_id


def test_a_run_is_found_by_its_name_with_its_log_and_its_data(mlflow_store, client, name):
    run = mlflow_store.open(name, "id")
    run.set_tags({NAME_TAG: f"{name} it's 100% é"})
    for _ in range(2):
        with storing_log(run):
            run.set_inputs([DataInput("train", "mine:Rows", "ab12", 7)])

    (found,) = mlflow_store.search(f"{name} it's 100% é")
    assert read_log(mlflow_store.run(found)).count("finished\n") == 2
    (data,) = client.get_run(run.run_id).inputs.dataset_inputs
    assert (data.dataset.digest, json.loads(data.dataset.profile)) == ("ab12", {"num_rows": 7})
