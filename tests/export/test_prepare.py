"""`export.prepare` decides which module is exported."""

import pytest
import torch

from trainrelay.errors import RecipeError


def test_prepare_may_change_the_model_in_place(ship):
    prepare = {"target": "tests.export.models:double_the_head", "args": {"factor": 3}}
    shipped = ship("Linear", prepare=prepare, only="trace")
    shipped.model.head.weight.data *= 3
    shipped.assert_right()


def test_prepare_may_return_a_part_that_the_objective_cannot_score(ship):
    shipped = ship("Linear", prepare={"target": "tests.export.models:only_the_head"}, only="trace")
    assert shipped.run([torch.zeros(5, 6)])[0].shape == (15,)
    assert "cannot score the prepared model" in shipped.text


def test_prepare_must_return_a_module(ship):
    with pytest.raises(RecipeError, match=r"export.prepare should return a torch.nn.Module"):
        ship("Linear", prepare={"target": "torch.nn:Module.state_dict"})
