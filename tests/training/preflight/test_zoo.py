"""The ready recipes can be cut."""

import pytest

from tests.model_zoo import test_recipes as recipes
from tests.training.support import saved_steps


@pytest.mark.slow
def test_the_detection_recipe_is_not_refused(project, monkeypatch):
    monkeypatch.setenv("DATA", "data")
    overrides = *recipes.ready(project, recipes.detection), "train.steps=1", "train.accumulate=2"
    assert saved_steps(project.train(*overrides).run) == [1]
