"""Turns plain data into a `Recipe`, or into one message that says what is wrong with it."""

import typing
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from trainrelay.errors import RecipeError, suggestion
from trainrelay.recipe.environment import expand_variables
from trainrelay.recipe.export_formats import ONNX
from trainrelay.recipe.reader import KeyPath, children, dotted
from trainrelay.recipe.schema import Recipe


def validate(data: dict[str, Any], where: Callable[[KeyPath], str]) -> Recipe:
    try:
        recipe = _validate_with_champion(expand_variables(data, where))
    except ValidationError as error:
        # A misspelt key is also reported as a missing one. The misspelling is the cause.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise RecipeError(f"{where(first['loc'])}: {_explain(first, data)}") from None
    for path, problem in _conflicts(recipe):
        raise RecipeError(f"{where(path)}: {dotted(path)} {problem}")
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
    shown = "" if isinstance(written, dict) else f", not {repr(written)[:80]}"
    return f"{dotted(path)} {problem}{shown}"


def _conflicts(recipe: Recipe) -> Iterator[tuple[KeyPath, str]]:
    """The keys that are valid alone, but not together with the others."""
    data, export = recipe.data, recipe.export
    if "train" not in recipe.model_fields_set and not recipe.warm_start:
        yield ("train",), "is missing; a recipe needs train, warm_start or both"
    loops = recipe.trains and not recipe.train.function
    if data.train is None and (loops or data.val is None):
        yield ("data", "train" if loops else "val"), "is missing"
    if recipe.train.processes > 1:
        yield from _conflicts_with_processes(recipe)
    if recipe.train.function:
        yield from _conflicts_with_function(recipe)
    for key in ("state", "optional"):
        if getattr(recipe.warm_start, key, False) and not recipe.trains:
            yield ("warm_start", key), "needs train"
    if recipe.train.accumulate > data.batch_size:
        yield ("train", "accumulate"), f"is more than the {data.batch_size} samples of a step"
    if data.val is None and recipe.monitor.model_fields_set:
        yield ("monitor",), "needs data.val"
    if recipe.promote and ONNX.name not in export.formats:
        yield ("promote",), "needs onnx among export.formats; add it, or set promote to null"
    if export.fp16 and ONNX.name not in export.formats:
        yield ("export", "fp16"), "applies to onnx, which is not among export.formats"
    several = len(export.checkpoints) > 1 or "every" in export.checkpoints
    if export.output and several and "{step" not in export.output.name:
        yield ("export", "output", "name"), "needs {step}, since several checkpoints are exported"


def _conflicts_with_processes(recipe: Recipe) -> Iterator[tuple[KeyPath, str]]:
    train, size = recipe.train, recipe.data.batch_size
    if train.function:
        yield ("train", "processes"), "should be 1 with train.function, which has its own loop"
    if train.accumulate <= size < train.processes * train.accumulate:
        times = "times train.accumulate " if train.accumulate > 1 else ""
        problem = f"{times}is more than the {size} samples of a step, which the processes share"
        yield ("train", "processes"), problem
    if ":" in train.device:
        problem = "names one GPU for several processes; use cuda, and set CUDA_VISIBLE_DEVICES"
        yield ("train", "device"), problem
    if train.strategy == "fsdp" and recipe.warm_start and recipe.warm_start.state:
        problem = "needs train.strategy: ddp until the first checkpoint; fsdp can resume from there"
        yield ("warm_start", "state"), problem


def _conflicts_with_function(recipe: Recipe) -> Iterator[tuple[KeyPath, str]]:
    still_apply = {"function", "device", "deterministic", "retries", "hang_timeout"}
    still_apply |= {"processes", "engine"}
    unused: list[KeyPath] = [("train", key) for key in recipe.train.model_fields_set - still_apply]
    unused += [("data", key) for key in recipe.data.model_fields_set & {"sampler", "drop_last"}]
    unused += [("monitor", key) for key in recipe.monitor.model_fields_set & {"patience", "every"}]
    if recipe.warm_start and recipe.warm_start.state:
        unused.append(("warm_start", "state"))
    for path in sorted(unused):
        yield path, "is for the built-in loop, which train.function replaces; remove it"
    if not set(recipe.export.checkpoints) <= {"best", "latest"}:
        yield ("export", "checkpoints"), "should be best: only train.function's result is exported"


def keys_at(path: KeyPath) -> list[str]:
    """The keys that the schema allows at `path`. There are none where they are the user's own."""
    kind: Any = Recipe
    for key in path:
        if fields := _fields(kind):
            kind = fields.get(str(key))
        else:
            kind = next((args[-1] for args in map(_container_args, _choices(kind)) if args), None)
    return [*_fields(kind), *(() if path else ("extends", "stages"))]


def is_unknown(path: KeyPath) -> bool:
    return any((keys := keys_at(path[:n])) and key not in keys for n, key in enumerate(path))


def _fields(kind: Any) -> dict[str, Any]:
    for choice in _choices(kind):
        if isinstance(choice, type) and issubclass(choice, BaseModel):
            return {f.alias or name: f.annotation for name, f in choice.model_fields.items()}
    return {}


def _container_args(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (list, dict) else ()


def _choices(kind: Any) -> list[Any]:
    """The members of a union, without their annotations."""
    if _container_args(kind) or not typing.get_args(kind):
        return [kind]
    return [choice for each in typing.get_args(kind) for choice in _choices(each)]
