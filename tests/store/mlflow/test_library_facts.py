"""The behaviour of MLflow itself that the store relies on, or works around."""

import pytest
from mlflow import MlflowClient
from mlflow.entities import Param
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository


@pytest.fixture
def client(mlflow_store):
    return MlflowClient(mlflow_store.connection.uri)


@pytest.fixture
def experiment(client, name):
    return client.create_experiment(name)


@pytest.fixture
def run_id(client, experiment):
    return client.create_run(experiment).info.run_id


def refusal(call, *arguments, **options):
    with pytest.raises(MlflowException) as raised:
        call(*arguments, **options)
    return raised.value.error_code


def test_a_parameter_takes_its_own_value_again_and_no_other(client, run_id):
    client.log_param(run_id, "key", "first")
    client.log_param(run_id, "key", "first")

    assert refusal(client.log_param, run_id, "key", "second") == "INVALID_PARAMETER_VALUE"
    batch = [Param("new", "1"), Param("key", "second")]
    assert refusal(client.log_batch, run_id, params=batch) == "INVALID_PARAMETER_VALUE"
    assert client.get_run(run_id).data.params == {"key": "first"}


def test_keys_are_restricted_and_values_cut(client, run_id):
    assert refusal(client.log_metric, run_id, "acc@1", 1) == "INVALID_PARAMETER_VALUE"
    client.log_param(run_id, "long", "x" * 6001)

    assert len(client.get_run(run_id).data.params["long"]) == 6000


def test_only_an_experiments_name_is_unique_and_stays_so_once_deleted(client, experiment, name):
    twins = {client.create_run(experiment, run_name="same").info.run_id for _ in range(2)}
    client.delete_experiment(experiment)

    assert len(twins) == 2
    assert refusal(client.create_experiment, name) == "RESOURCE_ALREADY_EXISTS"
    assert client.get_experiment_by_name(name).experiment_id == experiment


def test_a_step_that_is_logged_twice_shows_twice_and_the_latest_is_the_highest(client, run_id):
    for time, step in enumerate([5, 5, 3]):
        client.log_metric(run_id, "loss", 1.0, timestamp=time + 1, step=step)

    assert sorted(each.step for each in client.get_metric_history(run_id, "loss")) == [3, 5, 5]
    assert client.get_run(run_id).data.to_proto().metrics[0].step == 5


def test_a_local_folder_that_is_not_there_lists_as_empty(tmp_path):
    assert get_artifact_repository((tmp_path / "unmounted").as_uri()).list_artifacts() == []


def test_an_empty_path_deletes_every_artifact(remote, name):
    run = remote.store.open(name, "id")
    run.files.put("a/file", b"x")
    with pytest.raises(AssertionError):
        run.files.delete("")
    assert run.files.list("a") == ["a/file"]

    get_artifact_repository(run.artifact_uri, remote.front.url).delete_artifacts("")

    assert run.files.list("a") == []


def test_a_download_that_fails_cannot_be_told_from_a_missing_file(remote, name, tmp_path):
    run = remote.store.open(name, "id")
    run.files.put("there", b"x")
    download = get_artifact_repository(run.artifact_uri, remote.front.url).download_artifacts
    missing = refusal(download, "absent", str(tmp_path))
    remote.files.fail(503, pattern="^[^?]*/there$")

    assert refusal(download, "there", str(tmp_path)) == missing
