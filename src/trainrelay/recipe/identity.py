"""The settings that decide a run's result, so that a resume can refuse to change them."""

import hashlib
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from trainrelay.recipe.credentials import mask_credentials
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.reader import KeyPath, children, dotted
from trainrelay.recipe.schema import EmaConfig, Recipe
from trainrelay.recipe.sections.processor import takes_processor

_MAY_CHANGE = {
    "data.workers",
    "data.test",
    "warm_start.allow_missing",
    "warm_start.optional",
    "train.retries",
    "train.hang_timeout",
    "train.device",
    "train.processes",
    "train.strategy",
    "train.engine",
    "train.slurm",
    "train.local_loss",
    "compete",
    "checkpoint",
    "processor",
    "export",
    "promote",
    "schedule",
    "trigger",
    "notify",
    "retention",
}


def identity(loaded: LoadedRecipe, *, expanded: bool = False) -> dict[str, str]:
    """Each such setting that is not at its default, as text.

    With `expanded` it has what variables hold, and must be neither stored nor shown.
    """
    several, free = len(loaded.stages) > 1, free_keys(loaded)
    return {
        dotted(("stages", stage.index, *path) if several else path): text
        for stage in loaded.stages
        for path, text in _settings(stage.recipe, None if expanded else stage.written, (), free)
    }


def describe_differences(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [
        f"{key}: was {_shown(key, before)}, is now {_shown(key, now)}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def free_keys(loaded: LoadedRecipe) -> set[str]:
    """The keys that, with all below them, leave the trained weights as they are."""
    data = [stage.recipe.data for stage in loaded.stages]
    parts = (
        part for each in data for part in (each.train, each.val, each.collate, each.val_collate)
    )
    if not any(map(takes_processor, parts)):
        return _MAY_CHANGE
    return _MAY_CHANGE - {"processor"} | {"processor.requirements", "processor.optional"}


def is_data_argument(path: KeyPath) -> bool:
    return path[0] == "data" and "args" in path


@lru_cache(typed=True)
def value_digest(value: str | float | None, salt: str) -> str:
    """It is short and slow to compute, so it reveals a change but not the value."""
    return hashlib.scrypt(repr(value).encode(), salt=salt.encode(), n=2**12, r=8, p=1).hex()[:8]


def _shown(key: str, settings: dict[str, str]) -> str:
    if (text := settings.get(key)) is None:
        return "not set"
    value = text.strip('"')
    return text if mask_credentials(value, tuple(key.split("."))) == value else "***"


def _settings(
    value: Any, written: Any, path: KeyPath, free: set[str]
) -> Iterator[tuple[KeyPath, str]]:
    if dotted(path) in free:
        return
    items = children(value)
    if isinstance(value, BaseModel):
        # Defaults are left out, so that a key added by a later release changes no stored run.
        for name, field in type(value).model_fields.items():
            if isinstance(setting := getattr(value, name), BaseModel) or setting != field.default:
                items[field.alias or name] = setting
        if isinstance(value, EmaConfig) or (isinstance(value, Recipe) and not value.trains):
            yield (*path, "on" if path else "export_only"), "true"
    elif not items:
        yield path, _text(value, written, path)
    for key, child in items.items():
        yield from _settings(child, _written_child(written, key), (*path, key), free)


def _written_child(written: Any, key: Any) -> Any:
    if isinstance(written, list):
        return written[key]
    if isinstance(written, dict):
        return written if key == 0 and 0 not in written else written.get(key)
    return written  # a short form, such as one value for a list


def _text(value: Any, written: Any, path: KeyPath) -> str:
    if not (isinstance(written, str) and "${" in written):
        whole = isinstance(value, float) and value.is_integer()
        return json.dumps(int(value) if whole else value, ensure_ascii=False)
    # Such a variable may hold a path, a secret or a port. runs/pinned/variables.py pins those.
    if isinstance(value, str) or is_data_argument(path):
        return written
    return f"{written} (holding a value with the digest {value_digest(value, written)})"
