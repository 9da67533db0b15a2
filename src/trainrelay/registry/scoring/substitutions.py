"""The ways to put one of the champion's values in place of the challenger's, as plain data."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainrelay.recipe.schema import ObjectiveConfig, Recipe
from trainrelay.recipe.sections.code import CodeConfig
from trainrelay.recipe.sections.processor import ProcessorConfig
from trainrelay.registry.scoring.same_rows import Cause

Values = dict[str, Any]
"""All that decides the validation tensors, but for code and files, under the user's names."""

DATA = "$data"
"""The key of what `data.prepare` returned."""

_SPECS = ("val", "test", "collate", "val_collate")
_ABSENT = object()
# A map in which more values than this have changed is one thing, such as a vocabulary.
_MOST_SEPARATE = 8


class Substitution(NamedTuple):
    """A value that differs between the champion's data and the challenger's."""

    path: tuple[str, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        return ".".join(self.path) or "the recipe's data"

    def into_new(self, values: Values) -> Values:
        return dict(_with(values, self.path, self.old))

    def into_old(self, values: Values) -> Values:
        return dict(_with(values, self.path, self.new))

    def is_fitted_for_objective(self, values: Values) -> bool:
        return _refers_to(values["objective"], self.path)

    def cause(self, rows: int | None) -> Cause:
        """`rows` is the length of the challenger's validation set."""
        lists_rows = isinstance(self.new, list) and len(self.new) == rows
        if len(self.path) <= 1 or lists_rows or isinstance(self.new, str):
            return "source"
        return "table" if isinstance(self.new, list | dict) else "setting"


def values_of(recipe: Recipe, prepared: Any) -> Values:
    specs = {f"data.{key}": getattr(recipe.data, key) for key in _SPECS}
    # The processor is here for data that is built with `$processor`.
    specs |= {"objective": recipe.objective, "processor": recipe.processor}
    return {key: spec and spec.model_dump() for key, spec in specs.items()} | {DATA: prepared}


def apply(recipe: Recipe, values: Values) -> Recipe:
    specs = {key: (spec := values[f"data.{key}"]) and CodeConfig(**spec) for key in _SPECS}
    data = recipe.data.model_copy(update=specs)
    objective = ObjectiveConfig(**values["objective"])
    processor = values["processor"] and ProcessorConfig(**values["processor"])
    return recipe.model_copy(update={"data": data, "objective": objective, "processor": processor})


def find(old: Values, new: Values) -> list[Substitution]:
    """Each changed value alone, since the rows may have changed too, and then all together."""
    specs = [new[key] for key in new if key != DATA]
    changes = _differences(old, new, ())
    found = [each for each in changes if each.path[0] != DATA or _refers_to(specs, each.path)]
    return [*found, Substitution((), old, new)] if len(found) > 1 else found


def _refers_to(specs: Any, path: tuple[str, ...]) -> bool:
    """Whether a placeholder in `specs` stands for the value at `path`, or for a part of it."""
    names = re.findall(r'"(\$data(?:\.[\w.]+)?)"', json.dumps(specs, default=str))
    used = [tuple(name.split(".")) for name in names]
    return bool(path) and any(name[: len(path)] == path[: len(name)] for name in used)


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[Substitution]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        changed = [key for key in old | new if old.get(key, _ABSENT) != new.get(key, _ABSENT)]
        named = path in ((), (DATA,)) or path[-1] == "args"
        alike = old.keys() == new.keys() and len(changed) <= _MOST_SEPARATE
        if named or (alike and not {"target", "ref"} & set(changed)):
            for key in changed:
                yield from _differences(old.get(key, _ABSENT), new.get(key, _ABSENT), (*path, key))
            return
    yield Substitution(path, old, new)


def _with(values: Any, path: tuple[str, ...], value: Any) -> Any:
    if not path:
        return value
    changed = values | {path[0]: _with(values.get(path[0]), path[1:], value)}
    return {key: each for key, each in changed.items() if each is not _ABSENT}
