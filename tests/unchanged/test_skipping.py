"""Which nights are skipped. Each test's first night is a finished run of the same recipe."""

import logging

import pytest
from torch.utils.data import ConcatDataset, Subset

from trainrelay.errors import CodeError
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.recipe.load import load
from trainrelay.runs.context import PREPARED
from trainrelay.unchanged.jobs import _digest
from trainrelay.unchanged.launch import SkippedNight, open_or_skip

RECIPE = """\
name: tiny
model: {target: tiny:Net, args: {width: "${WIDTH:-16}"}}
data:
  prepare: {target: nightly:prepare}
  train: {target: nightly:Rows, args: {file: train.txt}}
  val: {target: nightly:Rows, args: {file: val.txt}}
train: {steps: 2, retries: 0}
export: {formats: []}
"""
CODE = """\
from pathlib import Path
import tiny

def prepare():
    with open("calls.txt", "a") as calls:
        calls.write("x")
    return {"day": Path("prepared.txt").read_text()}

class Rows(tiny.Points):
    def __init__(self, file):
        __import__("la" + "te")
        super().__init__(seed=(seed := int(Path(file).read_text())))
        self.seed = seed

    def fingerprint(self):
        return self.seed
"""


@pytest.fixture(autouse=True)
def files(project, caplog):
    caplog.set_level(logging.INFO, "trainrelay")
    project.use_mlflow()
    texts = {"recipe.yaml": RECIPE, "nightly.py": CODE, "late.py": "", "prepared.txt": "monday"}
    for name, text in (texts | {"train.txt": "1", "val.txt": "2", "test.txt": "3"}).items():
        project.write(name, text)


def open_night(project, id, *overrides, skip=True):
    return open_or_skip(load(project.recipe, overrides), id, skip)


def night(project, id, *overrides, skip=True):
    opened = open_night(project, id, *overrides, skip=skip)
    if not isinstance(opened, SkippedNight):
        run_pipeline(opened, PLAIN_TASKS)
    return opened


def test_each_change_makes_a_run_and_nothing_else_does(project, caplog, monkeypatch):
    first = night(project, "first", skip=False).run
    changes = {
        "train.txt": ("7", "data.train has changed"),
        "val.txt": ("7", "data.val has changed"),
        "prepared.txt": ("tuesday", "the result of data.prepare has changed"),
        "nightly.py": (f"{CODE}# edited\n", "the code has changed"),
        "late.py": ("# edited\n", "the code has changed"),
        "recipe.yaml": (f"{RECIPE}seed: 1\n", "the recipe, or one of its variables, has changed"),
    }
    for name, (text, reason) in changes.items():
        caplog.clear()
        before = (project.folder / name).read_text()
        project.write(name, text)
        assert not isinstance(open_night(project, name), SkippedNight) and reason in caplog.text
        project.write(name, before)
    with monkeypatch.context() as patch:
        patch.setenv("WIDTH", "8")
        assert not isinstance(open_night(project, "variable"), SkippedNight)

    project.write("recipe.yaml", f"# Only a comment.\nseed: 0\n{RECIPE}")
    count, skipped = len(project.store.search()), open_night(project, "same").as_json()
    assert len(project.store.search()) == count
    assert (skipped["run_id"], skipped["status"]) == (first.run_id, "finished")
    assert (skipped["skipped"], skipped["promoted"]) == (True, False)


def test_night_that_fails_is_tried_again_and_prepares_its_data_once(project):
    night(project, "first")
    project.write("prepared.txt", "tuesday")
    project.write("val.txt", "corrupt")
    for id in ("second", "third"):
        with pytest.raises(CodeError, match="corrupt"):
            night(project, id)
    project.write("val.txt", "2")
    mended = night(project, "third")
    assert mended.stored(PREPARED) == {"day": "tuesday"}
    assert (project.folder / "calls.txt").read_text() == "xxx"
    assert night(project, "fourth").same_as.run_id == mended.run.run_id
    assert not isinstance(night(project, "third"), SkippedNight)


def test_data_without_a_fingerprint_counts_as_changed(project, caplog):
    for id in ("first", "second"):
        night(project, id, "data.val={target: tiny:Points}")
    assert "data.val has no fingerprint()" in caplog.text and len(project.store.search()) == 2


def test_start_from_another_champion_is_no_change(project):
    plain = load(project.recipe)
    run_pipeline(first := open_or_skip(load(project.recipe), "first", True), PLAIN_TASKS)
    started = load(project.recipe, ["warm_start.from=models:/tiny/2"])
    assert open_or_skip(started, "second", True, plain).same_as.run_id == first.run.run_id


def test_run_that_kept_an_older_ready_recipe_does_not_stand_for_the_new_one(project, monkeypatch):
    (configs := project.root / "configs").mkdir()
    monkeypatch.setattr("trainrelay.recipe.load._configs", lambda: configs)
    project.write("recipe.yaml", "extends: ready")
    (configs / "ready.yaml").write_text(RECIPE)
    open_night(project, "first")
    (configs / "ready.yaml").write_text(f"{RECIPE}seed: 1\n")
    night(project, "first")
    assert not isinstance(open_night(project, "second"), SkippedNight)


@pytest.mark.slow
def test_flow_skips_after_a_promotion_until_the_test_data_changes(project):
    test = "data.test={target: nightly:Rows, args: {file: test.txt}}"
    overrides = [test, "export.formats=[onnx]", "promote={}"]
    first = project.flows.run(project.recipe, overrides)
    second = project.flows.run(project.recipe, overrides, skip_unchanged=True)
    assert (first["promoted"], first["skipped"]) == (True, False)
    assert second == first | {"promoted": False, "skipped": True}
    project.write("test.txt", "4")
    assert not isinstance(open_night(project, "third", *overrides), SkippedNight)


class Known(list):
    def fingerprint(self):
        return self[0]


def test_fingerprint_must_stand_for_every_row():
    rows = Known("abcd")
    assert _digest(Subset(rows, [0, 1])) == _digest(Subset(Known("abcd"), [0, 1])) is not None
    assert _digest(Subset(rows, [0, 1])) != _digest(Subset(rows, [0, 2]))
    assert _digest(ConcatDataset([rows, rows])) is not None
    assert _digest(ConcatDataset([rows, ["e"]])) is None
    assert _digest(Known([None])) is None
