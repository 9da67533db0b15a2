"""Exports and versions as the last release stored them."""

import json
import subprocess
import sys

import pytest

from tests.released import homes
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import METADATA, REPORT, GateReport, ModelMetadata
from trainrelay.artifact.versions import find_damage, open_version
from trainrelay.errors import Damaged
from trainrelay.runs.exports import recorded_exports
from trainrelay.store.mlflow.registered_model import RegisteredModel

PREDICT = """
import sys

import numpy as np

from trainrelay.artifact.runner import OnnxRunner
from trainrelay.artifact.versions import open_version
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel

model = RegisteredModel(Connection.from_environment(), "tiny")
artifact = open_version(model, model.aliased("champion"))
[given], [taken] = artifact.signature["inputs"], artifact.signature["outputs"]
run = OnnxRunner(artifact.onnx_files()[0], [given["name"]])
[outputs] = run([np.ones((5, *given["shape"][1:]), given["dtype"])])
assert outputs.shape == (5, *taken["shape"][1:]) and np.isfinite(outputs).all()
assert not {"torch", "prefect", "onnx"} & sys.modules.keys()
"""


@pytest.fixture
def model(project, empty_database):
    homes.unpack(homes.archives()[0], project.root, empty_database)
    return RegisteredModel(project.use_mlflow().connection, "tiny")


def test_champion_runs_with_neither_torch_nor_prefect(model):
    done = subprocess.run([sys.executable, "-c", PREDICT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_stored_files_have_the_keys_of_their_types(model):
    version = open_version(model, 2)
    for stored, kind in [(version.report, GateReport), (version.metadata, ModelMetadata)]:
        assert kind.__required_keys__ <= stored.keys() <= kind.__annotations__.keys()
    assert (version.passed, version.extra_digests, find_damage(model, 2)) == (True, {}, None)


def test_export_hands_out_only_the_bytes_that_passed(model, project):
    run = project.run("second")
    [export] = recorded_exports(run.info())
    assert ModelArtifact.open(run.files, export.folder).verify().keys() == {METADATA, "model.onnx"}

    run.files.put(f"{export.folder}/model.onnx", b"another")
    artifact = ModelArtifact.open(run.files, export.folder)
    assert artifact.metadata["step"] == export.step
    with pytest.raises(Damaged, match=f"{export.folder}/model.onnx is missing, or is not the file"):
        artifact.onnx_files()


def test_report_that_cannot_be_read_is_no_artifact_and_a_withdrawn_one_has_not_passed(project):
    files = project.store.open("name", "id").files
    for content in (b"", b"{", b"[]", b"{}", b'{"files": 1}', b"\xff"):
        files.put(f"one/{REPORT}", content)
        assert ModelArtifact.find(files, "one") is None
    with pytest.raises(Damaged, match=f"absent/{REPORT} is missing, or cannot be read"):
        ModelArtifact.open(files, "absent")

    files.put(f"one/{REPORT}", json.dumps({"files": {}}).encode())
    withdrawn = ModelArtifact.open(files, "one")
    assert (withdrawn.passed, withdrawn.verify()) == (False, {})
