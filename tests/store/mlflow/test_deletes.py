"""Stores that answer, and do not delete."""

import pytest
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.s3_artifact_repo import S3ArtifactRepository

from tests.store.test_outages import resume, trained
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Outage
from trainrelay.store.base import DeleteRefused


@pytest.mark.parametrize("status", [403, 200], ids=["denied", "reported as done"])
def test_training_goes_on_when_s3_keeps_the_files(remote, name, caplog, status):
    remote.s3.fail(status, "POST", "delete")

    run, checkpointer = trained(remote.store, name, steps=(1, 2, 3, 4))
    checkpointer.__exit__(None, None, None)

    assert "could not free 4 unused files" in caplog.text
    assert "Trying again" not in caplog.text
    assert ([each.step for each in read_history(run).live], resume(run)) == ([3, 4], 4)


@pytest.mark.xdist_group("servers")
@pytest.mark.parametrize("error", [NotImplementedError(), MlflowException("Not implemented yet")])
def test_a_failed_delete_is_an_outage_only_if_a_listing_fails_too(
    use, cluster, name, monkeypatch, error
):
    def refuse(*_):
        raise error

    files = use("direct").open(name, "one").files
    files.put("a/file", b"")
    monkeypatch.setattr(S3ArtifactRepository, "delete_artifacts", refuse)

    files.delete("a/absent")
    with pytest.raises(DeleteRefused, match="cannot delete a/file"):
        files.delete("a/file")
    cluster.s3.fail(503)
    with pytest.raises(Outage):
        files.delete("a/file")
