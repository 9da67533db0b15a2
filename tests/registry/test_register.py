import json
import shutil

import pytest
import safetensors.torch
import torch
from mlflow import MlflowClient

from tests.registry.jobs import kill_next_job
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Damaged, Killed, Refused
from trainrelay.export.launch import verify_exports
from trainrelay.registry import launch
from trainrelay.store.mlflow.registered_model import CHECKPOINT_TAG
from trainrelay.store.outage_retry import OutageRetry

pytestmark = pytest.mark.xdist_group("registry")


def test_version_holds_the_validated_bytes_and_the_weights(registry):
    context = registry.open("masked")
    version = launch.register(context, registry.exports["masked"])
    folder, (onnx, _) = registry.folder(version), registry.exports["masked"]
    assert {file.name for file in folder.iterdir()} == {
        *("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt", "report.json"),
        *("model.onnx", "metadata.json", "weights.safetensors"),
        *(registry.exports["masked"][1].file, "metadata.torchscript.json"),
    }
    assert (folder / onnx.file).read_bytes() == context.run.files.get(f"{onnx.folder}/{onnx.file}")
    assert json.loads((folder / "metadata.json").read_text())["classes"] == ["a", "b", "c"]
    weights = safetensors.torch.load_file(folder / "weights.safetensors")
    assert torch.equal(weights["weight"], registry.weight_of("masked"))
    assert registry.model.tags(version) == {
        "trainrelay.checkpoint": onnx.checkpoint,
        "trainrelay.step": "0",
    }
    assert list(verify_exports(context.run)) == []


def test_kills_at_every_point_leave_one_version(registry, monkeypatch):
    context = registry.open("best")
    for point in [
        ("before", "create_registered_model"),
        ("before", "create_model_version"),
        ("after", "create_model_version"),
    ]:
        kill_next_job(monkeypatch, *point)
        with pytest.raises(Killed):
            launch.register(context, registry.exports["best"])
    assert [launch.register(context, registry.exports["best"]) for _ in range(2)] == [1, 1]
    assert registry.versions() == [1]
    assert list(registry.folder(1).parent.iterdir()) == [registry.folder(1)]
    assert list(verify_exports(context.run)) == []


@pytest.mark.parametrize("copies", [1, 2])
def test_create_that_raises_after_it_succeeded_leaves_one_version(registry, monkeypatch, copies):
    """With two copies, another attempt made one at the same moment, or the request was resent."""
    run_id, create = registry.open("best").run.run_id, MlflowClient.create_model_version

    def unanswered(*args, **kwargs):
        monkeypatch.setattr(MlflowClient, "create_model_version", create)
        for _ in range(copies):
            create(*args, **kwargs)
        raise TimeoutError

    monkeypatch.setattr(MlflowClient, "create_model_version", unanswered)
    assert OutageRetry(60)(registry.model.add_version, run_id, "ab12", "/files", {}) == 1
    assert registry.versions() == [1]


def test_users_copy_of_a_version_is_no_duplicate(registry):
    context, _ = registry.register("best")
    tags, run_id = registry.model.tags(1), context.run.run_id
    registry.client.create_model_version(registry.name, f"models:/{registry.name}/1", run_id, tags)
    assert registry.model.version_of(run_id, tags[CHECKPOINT_TAG]) == 1
    assert registry.versions() == [1, 2]


def test_deleted_version_does_not_come_back_unless_its_model_went_too(registry):
    registry.register("best")
    registry.client.delete_model_version(registry.name, "1")
    outcome = registry.ship("best")
    assert (outcome.promoted, outcome.reason) == (False, "it has been deleted")
    assert registry.versions() == []
    registry.client.delete_registered_model(registry.name)
    assert registry.ship("best").promoted
    assert registry.champion() == 1


def test_export_that_was_damaged_after_the_gate_is_not_registered(registry):
    context = registry.open("best")
    [export] = registry.exports["best"]
    file = context.run.files.local(f"{export.folder}/{export.file}")
    original = file.read_bytes()
    try:
        file.write_bytes(original[:-1] + b"x")
        with pytest.raises(Damaged, match="not the file that was validated"):
            launch.register(context, [export])
    finally:
        file.write_bytes(original)
    with pytest.raises(Refused):
        launch.register(context, [type(export)(**vars(export) | {"passed": False})])
    assert registry.versions() == []


def test_whole_flow_registers_the_best_and_its_version_outlives_the_checkpoints(project):
    overrides = "promote.alias=champion", "checkpoint.keep={last: 1, best: 1}"
    first = project.flow(*overrides, "export.checkpoints=[5, best]")
    [best] = [each["step"] for each in first["checkpoints"] if each["best"]]
    client, run = MlflowClient(project.store.connection.uri), project.run()
    champion = client.get_model_version_by_alias("tiny", "champion")
    assert (first["version"], first["promoted"]) == (1, True)
    assert champion.tags["trainrelay.step"] == str(best)

    # A second pass of retention, now that nothing waits for step 5.
    again = project.flow(*overrides)
    assert 5 not in [each.step for each in read_history(run).live]
    assert (again["version"], again["reason"]) == (1, first["reason"])
    for folder in ("checkpoints", "exports"):
        shutil.rmtree(run.files.local(folder))
    assert list(verify_exports(run)) == []
    assert project.flows.promote("tiny", 1, "2024")["promoted"]
    decision = json.loads(client.get_model_version("tiny", "1").tags["trainrelay.decision.2024"])
    assert decision["figures"]["accuracy"] == pytest.approx(first["metrics"]["accuracy"])
