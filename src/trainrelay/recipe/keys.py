"""Which keys the schema allows at each place in a recipe."""

import typing
from typing import Any

from pydantic import BaseModel

from trainrelay.recipe.reader import KeyPath
from trainrelay.recipe.schema import Recipe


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
