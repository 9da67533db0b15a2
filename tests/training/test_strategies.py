from importlib import import_module
from pkgutil import iter_modules
from typing import get_args

from trainrelay.recipe.schema import TrainConfig
from trainrelay.training import strategies


def test_the_recipe_allows_exactly_the_strategies_that_exist():
    modules = {
        each.name: import_module(f"{strategies.__name__}.{each.name}")
        for each in iter_modules(strategies.__path__)
    }
    found = {name for name, module in modules.items() if hasattr(module, "STRATEGY")}
    assert found == set(get_args(TrainConfig.model_fields["strategy"].annotation))
