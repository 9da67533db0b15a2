"""Refuses a value from a deployment's form that another value, or every stage, would override."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from trainrelay.errors import RecipeError
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.merge import merge, override
from trainrelay.recipe.reader import Document, KeyPath, children, read_value


@dataclass(frozen=True)
class Setting:
    label: str
    text: str
    """The value as an override, key.path=value."""
    replaces: str | None = None
    """A key that has no effect beside this one."""

    @property
    def key(self) -> str:
        return self.text.partition("=")[0].strip()

    @property
    def path(self) -> KeyPath:
        return tuple(int(name) if name.isdecimal() else name for name in self.key.split("."))

    @property
    def value(self) -> Any:
        return read_value(self.text.partition("=")[2], self.path, self.label).data


def refuse_ignored(loaded: LoadedRecipe, settings: Sequence[Setting]) -> None:
    """Each of `settings`, applied in order, must hold in at least one stage."""
    stages = _stages(loaded, settings)
    for setting in settings:
        others = [each for each in settings if each is not setting]
        rivals = [e for e in others if e.replaces == setting.key and e.value != setting.value]
        if not _holds(setting, stages):
            if not _holds(setting, _stages(loaded, [setting])):
                last = f"stages.{len(loaded.stages) - 1}.{setting.key}"
                raise RecipeError(
                    f"{setting.label}: every stage has its own; set one, such as {last}"
                )
            rivals = [
                other for other in others if not _holds(setting, _stages(loaded, [setting, other]))
            ] or others
        if rivals:
            raise RecipeError(
                f"{setting.label} contradicts {rivals[0].label}, which would win; give only one"
            )


def _stages(loaded: LoadedRecipe, settings: Sequence[Setting]) -> list[dict[str, Any]]:
    """The recipe as each stage would see it. Each keeps the list `stages` too."""
    texts = [each.text for each in settings]
    data = reduce(override, texts, Document(loaded.written, {})).data
    return [merge(data, stage) for stage in data.get("stages") or [{}]]


def _holds(setting: Setting, stages: Sequence[dict[str, Any]]) -> bool:
    wanted = setting.value
    found: Sequence[Any] = stages
    for key in setting.path:
        found = [children(each).get(key) for each in found]
    # One value may stand for a list of one.
    return any(each in (wanted, [wanted]) or [each] == wanted for each in found)
