import json
import runpy

import pytest
import torch
from torch import nn

from tests.harness import pages
from tests.harness.project import assert_same_state, state_of
from trainrelay import Checkpointer
from trainrelay.checkpoint.save import snapshot
from trainrelay.errors import Diverged, Killed, StateError, Superseded, UsageError
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job
from trainrelay.runs.report import describe
from trainrelay.store.folder import FolderStore

KILL = """
        if step == 170:
            checkpointer.wait()
            __import__("os").kill(__import__("os").getpid(), 9)
"""


@pytest.fixture
def make(tmp_path):
    def make(**options):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        objects = {"model": model, "optimizer": optimizer}
        return Checkpointer("loop", objects, folder=tmp_path, **options), model, optimizer

    return make


def test_documented_examples_resume_exactly_and_load_one_object(project):
    project.use_mlflow()
    gan, sample = pages.files("checkpointer.md").values()
    runpy.run_path(str(project.write("whole.py", gan.replace('"gan"', '"whole"'))))
    with pytest.raises(Killed, match="SIGKILL"):
        run_job(Job(runpy.run_path, str(project.write("killed.py", gan + KILL))), what="the script")
    runpy.run_path(str(project.write("gan.py", gan)))

    run = project.run("gan")
    assert_same_state(run, project.run("whole"))
    report = describe(run)
    assert [each["resumed_from"] for each in report["attempts"]] == [None, 150]
    assert (report["status"], report["step"]) == ("finished", 300)

    loaded = runpy.run_path(str(project.write("sample.py", sample)))["generator"].state_dict()
    torch.testing.assert_close(loaded, state_of(run, "best")["generator"], rtol=0, atol=0)
    assert describe(run) == report


def test_documented_reader_needs_only_json_and_safetensors(make, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "SHARD_BYTES", 8)
    checkpointer, model, _ = make()
    with checkpointer:
        checkpointer.save(checkpointer.restore() + 1)
    exec(pages.files("checkpoints.md")["read_weights.py"], reader := {})
    (manifest,) = tmp_path.rglob("step-*.json")
    read = reader["read_weights"](manifest)
    assert {key: value.tolist() for key, value in read.items()} == {
        key: value.tolist() for key, value in model.state_dict().items()
    }
    page = (pages.DOCS / "checkpoints.md").read_text()
    assert [key for key in json.loads(manifest.read_bytes()) if f"`{key}`" not in page] == []


def test_restoring_some_objects_leaves_the_others(make):
    first, model, optimizer = make()
    first.restore()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    first.save(1)
    first.wait()
    second, restored, fresh = make()
    assert second.restore(only=["model"]) == 1
    assert torch.equal(restored.weight, model.weight) and not fresh.state


def test_state_that_nothing_takes_is_an_error(make, tmp_path):
    checkpointer, model, _ = make()
    with checkpointer:
        checkpointer.save(checkpointer.restore() + 1)
    with pytest.raises(StateError, match="optimizer"):
        Checkpointer("loop", {"model": model}, folder=tmp_path).restore()


def test_the_best_is_kept_and_loaded(make, tmp_path):
    checkpointer, *_ = make(monitor="score", mode="max", keep={"last": 1})
    with checkpointer:
        checkpointer.restore()
        for step, score in enumerate([1, 5, 5, 2], 1):
            checkpointer.save(step, {"score": torch.tensor(score)})
    assert checkpointer.load() == 2
    kept = describe(FolderStore(tmp_path).open("loop", "loop"))["checkpoints"]
    assert [each["step"] for each in kept] == [2, 4]


def test_nan_weights_are_not_saved(make):
    checkpointer, model, _ = make()
    with pytest.raises(Diverged, match="model/weight"), checkpointer:
        checkpointer.save(checkpointer.restore() + 1)
        model.weight.data.fill_(torch.nan)
        checkpointer.save(2)
    assert make()[0].restore() == 1


def test_an_older_script_stops_at_its_next_save(make):
    older, newer = make()[0], make()[0]
    older.restore()
    newer.restore()
    older.save(1)
    with pytest.raises(Superseded):
        older.wait()


def test_misuse_is_named(make):
    checkpointer, *_ = make()
    with pytest.raises(UsageError, match=r"restore\(\) before save"):
        checkpointer.save(1)
    checkpointer.save(checkpointer.restore() + 5)
    for call, message in [
        (lambda: checkpointer.save(4), "steps must rise"),
        (lambda: checkpointer.save(6.5), "whole number"),
        (lambda: checkpointer.save(6, {"loss": torch.ones(2)}), "loss is not one number"),
        (lambda: checkpointer.load(only=["modle"]), "did you mean model"),
        (lambda: make(keep={"lats": 1}), "keep.lats"),
        (lambda: make(mode="up"), "min or max"),
        (lambda: Checkpointer("loop", {"count": 3}), "count cannot be saved"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
