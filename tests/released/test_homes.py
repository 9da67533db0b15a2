"""What each release stored opens whole, in another place than where it was written."""

from pathlib import Path

import mlflow
import pytest
import safetensors.torch
import torch

from tests.harness import pages, tiny
from tests.harness.project import state_of
from tests.released import homes
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.checkpoint.restore import read_weights
from trainrelay.cli.commands.inspect import verify
from trainrelay.runs.report import describe

_ONLY_SHOWN = {"aliases", "champion", "rolled_back", "error"}
"""What `show` adds to a run's description."""


@pytest.fixture(params=homes.archives(), ids=lambda archive: archive.stem)
def shown(request, project, empty_database):
    found = homes.unpack(request.param, project.root, empty_database)
    project.folder.rename(project.root / "unused")
    project.use_mlflow()
    return found


def weights(project, id):
    return safetensors.torch.load_file(project.root / f"{id}.safetensors")


def assert_holds(now, then):
    """A later release may add keys."""
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def test_runs_are_described_as_they_were_and_have_their_weights(project, shown):
    assert [each["status"] for each in shown.values()] == ["finished", "finished", "failed"]
    for id, then in shown.items():
        run = project.run(id)
        assert_holds(describe(run), then)
        assert {bool(each["damage"]) for each in verify_checkpoints(run)} == {False}
        stored = dict(state_of(run, "best")["model"])
        torch.testing.assert_close(stored, weights(project, id), rtol=0, atol=0)


def test_champion_answers_as_its_weights_do(project, shown):
    assert project.cli("show").code == 0
    assert homes.FORMER_ROOT + "/home" not in homes.dump(project.home)
    uri = f"sqlite:///{project.home}/mlflow.db"
    version = mlflow.MlflowClient(uri, uri).get_model_version_by_alias("tiny", "champion")
    assert version.run_id == shown["second"]["run_id"]
    model, points = tiny.Net().eval(), tiny.Points(7, seed=9).points
    model.load_state_dict(weights(project, "second"))
    (answer,) = mlflow.pyfunc.load_model(version.source).predict(points.numpy()).values()
    torch.testing.assert_close(torch.from_numpy(answer), model(points).detach())


def test_unfinished_run_goes_on_in_other_processes(project, shown):
    only_training = "export.formats=[]", "promote=null"
    report = project.flows.resume(
        None, ["train.processes=2", "train.strategy=fsdp", *only_training]
    )
    assert (report["status"], report["step"]) == ("finished", 21)
    assert report["attempts"][-1]["resumed_from"] == shown["unfinished"]["step"] > 0


def test_unfinished_run_resumes_with_its_stored_code_and_challenges_the_champion(project, shown):
    report = project.flows.resume()
    assert (report["id"], report["status"], report["step"]) == ("unfinished", "finished", 21)
    assert report["attempts"][-1]["resumed_from"] == shown["unfinished"]["step"] > 0
    assert report["version"] == 3 and "version 2's" in report["reason"]


def test_pruned_home_keeps_its_records_and_its_versions_answer_rows(project, empty_database):
    then = homes.unpack(homes.PRUNED, project.root, empty_database)
    project.use_mlflow()
    runs = then["runs"]
    assert [each["freed"] for each in runs.values()] == [True, True, False]
    assert [each["version_freed"] for each in runs.values()] == [False, True, False]
    for id, shown in runs.items():
        now = describe(project.run(id))
        assert_holds(now, {key: shown[key] for key in shown.keys() - _ONLY_SHOWN})
        assert not any(each["damage"] for each in verify_checkpoints(project.run(id)))
    new = project.write("new.csv", homes.NEW_ROWS)
    for version, answers in then["answers"].items():
        found = project.cli("predict", f"tabular/{version}", new, "--json").json["predictions"]
        for now, before in zip(found, answers, strict=True):
            assert now["label"] == before["label"]
            assert now["score"] == pytest.approx(before["score"], abs=1e-5)


def test_home_that_stores_large_files_once_has_all_of_them(project, empty_database, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root / "cache"))
    then = homes.unpack(homes.SHARED, project.root, empty_database)
    project.use_mlflow()
    now = describe(run := project.run("large"), download=False)
    assert_holds(now, {key: then[key] for key in then.keys() - _ONLY_SHOWN})
    large = [Path(path).suffix for path, size in run.files.sizes("").items() if size >= 64 << 20]
    assert sorted(large) == [".onnx", ".safetensors", ".safetensors"]
    assert verify(run.run_id).data["intact"]
    assert Path(now["exports"][0]["path"]).stat().st_size >= 64 << 20

    exec(pages.files("checkpoints.md")["read_weights.py"], reader := {})
    live = read_history(run).live
    assert len(live) == 2
    for each in live:
        by_the_page = reader["read_weights"](run.files.local(each.position.path))
        weights = read_weights(run.files, each)
        assert by_the_page.keys() == weights.keys() and "table.weight" in weights
        assert all((weights[key].numpy() == by_the_page[key]).all() for key in weights)
