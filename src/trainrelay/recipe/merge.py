"""How `extends`, stages and overrides change a recipe."""

from typing import Any

from trainrelay.errors import RecipeError
from trainrelay.recipe.credentials import refuse_credentials
from trainrelay.recipe.keys import is_unknown
from trainrelay.recipe.reader import Document, KeyPath, dotted, read_value

# Setting the first of a pair drops an inherited second.
_EXCLUSIVE = [("target", "ref"), ("ref", "target"), ("ref", "args")]
_EXCLUSIVE_IN_TRAIN = [("epochs", "steps"), ("steps", "epochs")]


def merge(base: Any, change: Any, path: KeyPath = ()) -> Any:
    """Maps merge, lists replace, null removes, and a changed target drops the inherited args."""
    if isinstance(change, list):
        return [merge(None, item, (*path, index)) for index, item in enumerate(change)]
    if not isinstance(change, dict):
        return change
    inherited = base if isinstance(base, dict) else {}
    merged = dict(inherited)
    if path[-1:] != ("args",):
        if "target" in merged and change.get("target", merged["target"]) != merged["target"]:
            merged.pop("args", None)
            if path == ("processor",):  # its files and requirements are the other one's too
                merged = {}
        for key, other in _EXCLUSIVE + (_EXCLUSIVE_IN_TRAIN if path[-1:] == ("train",) else []):
            if change.get(key) is not None:
                merged.pop(other, None)
    for key, value in change.items():
        # A null with nothing to remove stays: in args as Python's None, in a stage until that is
        # merged, and under an unknown key so that validation refuses the key.
        keeps_null = "args" in path or path[:1] == ("stages",) or is_unknown((*path, key))
        if value is None and (inherited.get(key) is not None or not keeps_null):
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value, (*path, key))
    return merged


def extend(base: Document, change: Document) -> Document:
    refuse_credentials(change.data, (), change.places)
    return Document(merge(base.data, change.data), base.places | change.places)


def override(document: Document, text: str) -> Document:
    """Apply one `key.path=value`. A number in the path picks an item of a list."""
    keys, equals, value = text.partition("=")
    label = f"override {keys}"
    names = keys.strip().split(".")
    if not equals or not all(names):
        raise RecipeError(f"override {text!r}: write it as key.path=value")
    if not value.strip():
        raise RecipeError(f'{label}: no value; write null to remove the key, or "" for no text')
    path = tuple(int(name) if name.isdecimal() else name for name in names)
    change = read_value(value, path, label)
    refuse_credentials(change.data, path, {(): label})
    added = {path[:length]: label for length in range(1, len(path))}
    data = _set(document.data, change.data, path, 0, label)
    return Document(data, added | document.places | change.places)


def _set(base: Any, value: Any, path: KeyPath, depth: int, label: str) -> Any:
    if depth == len(path):
        return merge(base, value, path)
    key, here = path[depth], path[:depth]
    if isinstance(base, list):
        if key not in range(len(base)):
            raise RecipeError(f"{label}: {dotted(here)} is a list of {len(base)}, counted from 0")
        return [*base[:key], _set(base[key], value, path, depth + 1, label), *base[key + 1 :]]
    if depth == len(path) - 1:
        return merge(base, {key: value}, here)
    inner = base if isinstance(base, dict) else {}
    if value is None and key not in inner and "args" not in path and not is_unknown(path):
        return base
    return inner | {key: _set(inner.get(key), value, path, depth + 1, label)}
