"""A home stores a large export once, in its version's folder."""

import shutil
from pathlib import Path

from trainrelay.artifact.versions import find_damage
from trainrelay.cli.commands.inspect import verify
from trainrelay.cli.commands.prune import prune
from trainrelay.disk import dirs
from trainrelay.flows.pipeline import export_and_validate, run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.runs.report import describe
from trainrelay.store.mlflow.registered_model import RegisteredModel

LARGE = """
import tiny
from trainrelay.export import storage

storage.SHARED_FROM_BYTES = 0


def net():
    return tiny.Net()
"""


def test_it_is_stored_once_and_its_path_is_a_copy(project, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root / "cache"))
    project.write("large.py", LARGE)
    project.use_mlflow()
    context = project.open("model.target=large:net", "train.epochs=1", "promote={}")
    run_pipeline(context, PLAIN_TASKS)
    run, model = context.run, RegisteredModel(project.store.connection, "tiny")

    def path(**options):
        found = describe(run, **options)["exports"][0]["path"]
        return found and Path(found)

    (stored,) = [each for each in run.files.list("") if each.endswith("model.onnx")]
    content = run.files.get(stored)
    assert path().read_bytes() == content
    assert {"metadata.json", "report.json", "report.md"} < {f.name for f in path().parent.iterdir()}
    path().write_bytes(b"edited")
    assert find_damage(model, 1) is None and verify(run.run_id).data["intact"]
    assert path().read_bytes() == content

    shutil.rmtree(dirs.cache() / "exports")
    assert path(download=False).read_bytes() == content
    shutil.rmtree(dirs.cache() / "exports")
    (dirs.cache() / "exports").touch()
    assert path() is None and "the cache cannot take its copy" in caplog.text

    versions = run.files.list("versions")
    export_and_validate(context, PLAIN_TASKS, again=True)
    assert run.files.list("versions") == versions and path().is_relative_to(project.home)
    prune("tiny", keep_runs=0)
    assert path() is None and find_damage(model, 1) is None
