"""Loads a recipe from a file, or from a run that stored it."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, reduce
from importlib import resources
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from trainrelay.errors import Damaged, RecipeError, suggestion
from trainrelay.recipe.code.code_files import locate
from trainrelay.recipe.environment import expand_variables
from trainrelay.recipe.merge import extend, merge, override
from trainrelay.recipe.reader import Document, KeyPath, read_file
from trainrelay.recipe.schema import Recipe
from trainrelay.recipe.validation import validate

MAX_EXTENDS = 16

_STAGE_SECTIONS = ("model", "data", "objective", "train", "monitor", "checkpoint")
STAGE_KEYS = ("name", "seed", *_STAGE_SECTIONS, "compete")


@dataclass(frozen=True)
class Stage:
    index: int
    name: str
    recipe: Recipe
    written: dict[str, Any]
    """The stage's whole recipe, with variables not expanded."""


@dataclass(frozen=True)
class ReadyBase:
    """The ready recipe that a recipe is or extends, which an upgrade of trainrelay may change."""

    digest: str
    files: Sequence[Document]
    """The user's own files, in the order in which they were applied to it."""
    overrides: Sequence[str]


class LoadedRecipe:
    """A valid recipe as it was written, where it came from, and its stages."""

    def __init__(self, document: Document, folders: Sequence[Path], label: str) -> None:
        self.written: dict[str, Any] = document.data
        self.places = document.places
        self.folders = list(folders)
        """Where the recipe's code is imported from. The first is its working directory."""
        self.label = label
        self.snapshot: dict[str, bytes] | None = None
        """The user's Python files that it imports, by name, known once it has been checked."""
        self.ready_base: ReadyBase | None = None
        self.stages = self._stages()

    @property
    def code(self) -> dict[str, Path]:
        """Where those files are on this machine."""
        return {name: locate(name, self.folders) for name in self.snapshot or ()}

    @property
    def recipe(self) -> Recipe:
        """The last stage's recipe, whose model is the one that is exported."""
        return self.stages[-1].recipe

    def where(self, path: KeyPath, stage: int | None = None) -> str:
        """The file and line of the key at `path`, or of the nearest one around it."""
        index = len(self.written.get("stages") or ()) - 1 if stage is None else stage
        for length in range(len(path), 0, -1):
            for key in (("stages", index, *path[:length]), path[:length]):
                if key in self.places:
                    return self.places[key]
        return self.places.get((), self.label)

    def yaml(self) -> bytes:
        yaml, text = YAML(), io.BytesIO()
        yaml.dump(self.written, text)
        return text.getvalue()

    def __str__(self) -> str:
        return self.label

    def _stages(self) -> list[Stage]:
        shared = {key: value for key, value in self.written.items() if key != "stages"}
        changes = self.written.get("stages", [{"name": "train"}])
        if not isinstance(changes, list) or not changes:
            raise RecipeError(f"{self.where(('stages',), 0)}: stages should be a list of maps")
        stages: list[Stage] = []
        for index, change in enumerate(changes):
            name = self._stage_name(index, change)
            if name in (stage.name for stage in stages):
                raise RecipeError(f"{self.where(('name',), index)}: two stages are named {name}")
            written = merge(shared, {key: change[key] for key in change if key != "name"})
            recipe = validate(written, partial(self.where, stage=index))
            if len(changes) > 1 and not recipe.trains:
                raise RecipeError(f"{self.where(('stages', index), 0)}: stage {name} needs train")
            stages.append(Stage(index, name, recipe, written))
        return stages

    def _stage_name(self, index: int, change: Any) -> str:
        if not isinstance(change, dict):
            raise RecipeError(f"{self.where(('stages', index), 0)}: a stage should be a map")
        for key in change:
            if key not in STAGE_KEYS:
                hint = suggestion(str(key), STAGE_KEYS)
                raise RecipeError(f"{self.where((key,), index)}: a stage cannot set {key}{hint}")
        if isinstance(change.get("data"), dict) and "prepare" in change["data"]:
            raise RecipeError(
                f"{self.where(('data', 'prepare'), index)}: a stage cannot set data.prepare, "
                "which runs once per run"
            )
        return str(change.get("name") or f"stage {index + 1}")


def load(recipe: str | Path, overrides: Sequence[str] = ()) -> LoadedRecipe:
    """Read `recipe`, which is a path or the name of a ready one."""
    path, label = _find(str(recipe), Path())
    files = _with_bases(path, label, ())
    # A ready recipe has no code or data beside it. Its paths are the user's.
    own = {file: document for file, document in files.items() if file.parent != _configs()}
    folders = dict.fromkeys([file.parent for file in reversed(own)] or [Path.cwd()])
    document = reduce(extend, files.values(), Document({}, {}))
    with _noting_recipe(document):
        document = reduce(override, overrides, document)
    with _noting_recipe(document):
        loaded = LoadedRecipe(document, list(folders), label)
    if ready := [document.data for file, document in files.items() if file not in own]:
        digest = hashlib.sha256(repr(ready).encode()).hexdigest()
        loaded.ready_base = ReadyBase(digest, list(own.values()), list(overrides))
    return loaded


def load_stored(
    text: bytes, overrides: Sequence[str], folders: Sequence[Path], label: str
) -> LoadedRecipe:
    """Read what `LoadedRecipe.yaml` wrote, perhaps on a machine that lacks the recipe's folder."""
    working = folders[0] if folders[0].is_dir() else Path.cwd()
    document = reduce(override, overrides, _read_stored(text, label))
    return LoadedRecipe(document, [working, *folders[1:]], label)


def with_stored_base(loaded: LoadedRecipe, text: bytes, label: str) -> LoadedRecipe:
    """`loaded`, with a run's stored recipe in the place of the ready one that it rests on."""
    assert loaded.ready_base is not None
    stored = _read_stored(text, label)
    document = reduce(extend, loaded.ready_base.files, stored)
    document = reduce(override, loaded.ready_base.overrides, document)
    data = _without_new_nulls(document.data, stored.data)
    return LoadedRecipe(Document(data, document.places), loaded.folders, loaded.label)


@contextmanager
def _noting_recipe(document: Document) -> Iterator[None]:
    """Give a refusal what has been read so far, whose `notify` may say whom to tell."""
    try:
        yield
    except RecipeError as error:
        error.written = {**error.written, **document.data}
        raise


def _read_stored(text: bytes, label: str) -> Document:
    data = None
    with suppress(YAMLError):
        data = YAML(typ="safe", pure=True).load(text)
    if not isinstance(data, dict):
        raise Damaged(f"{label} is damaged; run the command that started it again")
    return Document(data, {})


def _without_new_nulls(data: Any, stored: Any) -> Any:
    """A null that removed an argument the first time would now pass None for it."""
    if not (isinstance(data, dict) and isinstance(stored, dict)):
        return data
    kept = {key: value for key, value in data.items() if value is not None or key in stored}
    return {key: _without_new_nulls(value, stored.get(key)) for key, value in kept.items()}


def _configs() -> Path:
    return Path(str(resources.files("trainrelay")), "configs").resolve()


def _find(name: str, folder: Path, prefix: str = "") -> tuple[Path, str]:
    """The file that `name` means, and what to call it in messages."""
    ready = {file.stem: file for file in sorted(_configs().glob("*.yaml"))}
    path = folder / Path(name).expanduser()
    try:
        if name in ready and not path.is_file():
            return ready[name], f"{name}.yaml"
        if path.exists():
            return path.parent.resolve() / path.name, name
    except OSError as error:
        raise RecipeError(f"{prefix}{name[:200]}: {error.strerror}") from None
    beside = [str(Path(name).parent / file.name) for file in path.parent.glob("*.y*ml")]
    raise RecipeError(f"{prefix}{name}: no such recipe{suggestion(name, [*beside, *ready])}")


def _with_bases(path: Path, label: str, above: tuple[Path, ...]) -> dict[Path, Document]:
    """Each file's own keys. A file comes after the one that it extends."""
    document = read_file(path, label)
    name = document.data.pop("extends", None)
    if name is None:
        return {path: document}
    with _noting_recipe(document):
        place = document.places.get(("extends",), label)
        return _bases(name, place, path, above) | {path: document}


def _bases(name: Any, place: str, path: Path, above: tuple[Path, ...]) -> dict[Path, Document]:
    if not isinstance(name, str):
        raise RecipeError(f"{place}: extends should be the path or name of one recipe")
    name = str(expand_variables(name, lambda _: place, ("extends",)))
    base_path, base_label = _find(name, path.parent, f"{place}: extends ")
    if base_path in (*above, path):
        raise RecipeError(f"{place}: extends goes in a circle, back to {base_label}")
    if len(above) >= MAX_EXTENDS:
        raise RecipeError(f"{place}: extends goes deeper than the limit of {MAX_EXTENDS} files")
    return _with_bases(base_path, base_label, (*above, path))
