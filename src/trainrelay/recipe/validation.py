"""Turns plain data into a `Recipe`, or into one message that says what is wrong with it."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainrelay.errors import RecipeError, suggestion
from trainrelay.recipe.conflicts import find_conflicts
from trainrelay.recipe.environment import expand_variables
from trainrelay.recipe.keys import keys_at
from trainrelay.recipe.reader import KeyPath, children, dotted
from trainrelay.recipe.schema import Recipe
from trainrelay.secrets import declare_secret


def validate(data: dict[str, Any], where: Callable[[KeyPath], str]) -> Recipe:
    try:
        recipe = _validate_with_champion(expand_variables(data, where))
    except ValidationError as error:
        # A misspelt key is also reported as a missing one. The misspelling is the cause.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise RecipeError(f"{where(first['loc'])}: {_explain(first, data)}") from None
    for path, problem in find_conflicts(recipe):
        raise RecipeError(f"{where(path)}: {dotted(path)} {problem}")
    declare_secret(recipe.notify.variables)
    return recipe


def _validate_with_champion(data: dict[str, Any]) -> Recipe:
    """Under `start: champion`, `warm_start` needs no `from`: it then applies to the champion only.

    Its keys are checked all the same, and a run that has no champion has no warm start.
    """
    match data:
        case {"schedule": {"start": "champion"}, "warm_start": dict(keys)} if "from" not in keys:
            completed = data | {"warm_start": keys | {"from": "models:/champion/1"}}
            return Recipe.model_validate(completed).model_copy(update={"warm_start": None})
    return Recipe.model_validate(data)


def _explain(error: ErrorDetails, data: dict[str, Any]) -> str:
    path, kind = error["loc"], error["type"]
    if kind == "missing":
        return f"missing key {dotted(path)}"
    if kind in ("extra_forbidden", "invalid_key"):
        prefix = dotted((*path[:-1], ""))
        return f"unknown key {dotted(path)}{suggestion(str(path[-1]), keys_at(path[:-1]), prefix)}"
    if path[-1:] == ("[key]",):
        wanted = "text; quote it" if kind == "string_type" else "a whole number"
        return f"{dotted(path[:-2])}: the key {error['input']!r} should be {wanted}"
    # The value is shown as it was written, so that a variable's content stays out of logs.
    written: Any = data
    for depth, key in enumerate(path):
        if key not in children(written):
            path = path[:depth]
            break
        written = written[key]
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if kind in ("model_type", "dict_type"):
        keys = keys_at(path)
        problem = "should be a map" + (f" with keys such as {keys[0]}" if keys else "")
    may_be_address = path[:1] == ("notify",) and "://" in repr(written)
    shown = "" if isinstance(written, dict) or may_be_address else f", not {repr(written)[:80]}"
    return f"{dotted(path)} {problem}{shown}"
