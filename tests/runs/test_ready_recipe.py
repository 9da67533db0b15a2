"""A command that is run again after an upgrade goes on with the recipe that it began with."""

import shutil

import pytest

from tests.harness.project import RECIPE
from trainrelay.errors import RecipeError
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle

UPGRADED = RECIPE.replace("lr: 0.02", "lr: 0.5") + "processor: {target: 'tiny:Net'}\n"


@pytest.fixture
def ready(project, monkeypatch):
    (configs := project.root / "configs").mkdir()
    monkeypatch.setattr("trainrelay.recipe.load._configs", lambda: configs)
    shutil.copy(project.folder / "tiny.py", project.root)
    project.write("mine.yaml", "extends: ready\ndata: {train: {args: {noise: null}}}")
    (file := configs / "ready.yaml").write_text(RECIPE)
    return file


def run(project, recipe, *overrides, id="one"):
    return lifecycle.open_run(project.store, load(recipe, overrides), id).loaded


@pytest.mark.parametrize("recipe", ["ready", "project/mine.yaml"])
@pytest.mark.parametrize("is_from_last_release", [False, True])
def test_run_keeps_its_recipe(project, ready, monkeypatch, recipe, is_from_last_release):
    with monkeypatch.context() as patch:
        if is_from_last_release:
            patch.setattr(lifecycle, "_as_begun", lambda _, loaded: loaded)
        begun = run(project, recipe, "train.epochs=2").written
    ready.write_text(UPGRADED)
    assert run(project, recipe, "train.epochs=2").written == begun
    assert run(project, recipe, "train.epochs=2", "data.workers=1").recipe.data.workers == 1
    with pytest.raises(RecipeError, match=r"train\.epochs: was 2, is now 4"):
        run(project, recipe, "train.epochs=4")
    new = run(project, recipe, "processor=null", id="two")
    assert new.recipe.train.optimizer.args == {"lr": 0.5}


def test_without_an_upgrade_a_forgotten_override_is_still_refused(project, ready):
    run(project, "ready", "train.epochs=2")
    with pytest.raises(RecipeError, match=r"train\.epochs: was 2, is now 3"):
        run(project, "ready")
