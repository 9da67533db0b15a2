"""What a night sends to a server and leaves there, and `prune` on servers and S3."""

import json
import shutil
from pathlib import Path

import pytest

from tests.registry.jobs import RUN_JOB, traced
from tests.retention.shelf import Shelf
from trainrelay.artifact.versions import find_damage
from trainrelay.cli.commands.inspect import verify
from trainrelay.cli.commands.prune import prune
from trainrelay.disk import dirs
from trainrelay.flows.pipeline import export_and_validate, run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job
from trainrelay.runs.report import describe
from trainrelay.store.base import DeleteRefused
from trainrelay.store.mlflow.registered_model import RegisteredModel

pytestmark = pytest.mark.xdist_group("servers")


def test_prune_frees_the_files_unless_s3_keeps_them(remote, name):
    shelf = Shelf(remote.store, name)
    shelf.night(False), shelf.night()
    before = shelf.files()

    remote.s3.fail(200, "POST", "delete")
    with pytest.raises(DeleteRefused, match="nothing was freed"):
        shelf.prune(1, 1)
    assert (shelf.freed(), shelf.versions(), shelf.files()) == ([], [1, 2], before)
    remote.s3.heal()

    assert shelf.prune(1, 1).freed_bytes == sum(before.values()) - sum(shelf.files().values())
    assert {number for number, _ in shelf.files()} == {2}
    assert (shelf.freed(), shelf.versions()) == ([1], [2])


@pytest.mark.slow
def test_the_onnx_file_goes_up_once_and_comes_down_once(project, use, cluster, name, monkeypatch):
    def night(id, *overrides):
        context = project.open(f"name={name}", "train.epochs=1", "promote={}", *overrides, id=id)
        requests.clear()
        run_pipeline(context, PLAIN_TASKS)
        return context, describe(context.run)

    def transfers():
        return sorted(method for method, path in requests if path.endswith("/model.onnx"))

    def stored(run):
        return [path for path in run.files.list("") if path.endswith("model.onnx")]

    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root / "cache"))
    monkeypatch.setattr(RUN_JOB, lambda job, **how: run_job(Job(traced, job), **how))
    project.store, requests = use("proxied"), cluster.fronts["proxied"].requests
    model = RegisteredModel(project.store.connection, name)

    first, made = night("1", "export.output={folder: out}")
    assert transfers() == ["GET", "PUT"] and len(stored(first.run)) == 1
    beside = Path(made["exports"][0]["path"]).parent
    assert json.loads((beside / "report.json").read_text())["passed"]
    assert (beside / "metadata.json").exists() and (beside / "report.md").exists()
    assert {file.name for file in project.folder.glob("out/*/*")} == {"model.onnx", "metadata.json"}
    assert "stored_in" not in json.loads(model.files(1).get("report.json"))

    second, made = night("2", "train.optimizer.args.lr=0")
    assert transfers() == ["GET", "GET", "PUT"]  # one is the champion's
    content = Path(made["exports"][0]["path"]).read_bytes()

    # The version goes and its run's export stays, and the other way round.
    assert prune(name, keep_runs=1, keep_versions=0).error is None
    shutil.rmtree(dirs.cache())
    assert Path(describe(second.run)["exports"][0]["path"]).read_bytes() == content
    assert not any("weights" in path for path in second.run.files.list("versions"))
    assert (model.has(2), find_damage(model, 1)) == (False, None)
    assert verify(first.run.run_id).data["intact"] and verify(second.run.run_id).data["intact"]

    # Neither a later version of the same export nor a new export touches a version's folder.
    night("2", "train.optimizer.args.lr=0", f"promote.model={name}-other")
    export_and_validate(second, PLAIN_TASKS, again=True)
    assert find_damage(RegisteredModel(model.connection, f"{name}-other"), 1) is None
    prune(name, keep_runs=0)
    assert len(stored(second.run)) == 1 and verify(second.run.run_id).data["intact"]
