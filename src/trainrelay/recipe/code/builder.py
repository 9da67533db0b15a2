"""Imports and calls what a recipe names. Runs in child processes only."""

import copy
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from trainrelay.errors import RecipeError, TrainrelayError, suggestion
from trainrelay.recipe.load import LoadedRecipe, Stage
from trainrelay.recipe.reader import KeyPath, children, dotted, leaves
from trainrelay.recipe.sections.code import CodeConfig, TargetConfig

_PLACEHOLDER = re.compile(r"(\$+)([A-Za-z_][\w.]*)")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_DATA_SECTIONS = ("data.train", "data.val", "data.test", "data.collate", "data.val_collate")
_WITH_ATTRIBUTES = {"dataset": "the data set", "collate": "the collate function"}
_LENGTHS = ("total_steps", "steps_per_epoch")
# The placeholders that each section may use besides $data.KEY. To add one, list it here, and have
# the code that builds the section pass its value to `Builder.with_values`.
_PLACEHOLDERS_OF: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_DATA_SECTIONS, ("processor",)),
    "data.sampler": ("dataset",),
    "model": _LENGTHS,
    "objective": (*_LENGTHS, "model"),
    "train.optimizer": (*_LENGTHS, "model"),
    "train.scheduler": (*_LENGTHS, "model", "optimizer"),
    "train.hooks": (*_LENGTHS, "model", "optimizer"),
    "train.function": ("model",),
    "processor.args": ("dataset", "collate"),
    "processor.files": ("dataset", "collate"),
    "export.prepare": ("model",),
    "export.files": ("model", "collate"),
}
# These get a first positional argument, unless their args use one of these placeholders.
_FIRST: dict[str, set[str]] = {
    "train.optimizer": {"model", "optimizer"},
    "train.scheduler": {"model", "optimizer"},
    "export.prepare": {"model"},
    "train.function": set(),
    "export.files": set(),
    "processor.files": set(),
}


def enter_folders(folders: Sequence[Path]) -> None:
    """Make the recipe's folders importable, and the first of them the working directory."""
    # Imported here, because the flow's process must not import torch.
    from trainrelay.reproducibility.mkl import warm_up_mkl

    warm_up_mkl()
    if folders[0].is_dir():  # a node of a cluster may have only the run's stored code
        os.chdir(folders[0])
    sys.path[:0] = map(str, folders)
    importlib.invalidate_caches()


class Builder:
    """Builds the parts of one stage's recipe. `values` holds what placeholders stand for."""

    def __init__(self, loaded: LoadedRecipe, stage: Stage, data: Any = None) -> None:
        self.loaded, self.stage, self.recipe = loaded, stage, stage.recipe
        self.values: Mapping[str, Any] = {"data": data}
        self.datasets: dict[str, Any] = {}
        """The data sets built so far, by their key in `data`. `with_values` shares this."""

    def with_values(self, **values: Any) -> Self:
        """A builder that also knows these placeholders."""
        other = copy.copy(self)
        other.values = {**self.values, **values}
        return other

    def build(self, *path: str | int, first: Any = None, defaults: Any = None) -> Any:
        """What the recipe names at `path`, or None if it names nothing there."""
        spec: Any = self.recipe
        for key in path:
            spec = spec[key] if isinstance(key, int) else getattr(spec, key)
        return spec and self._call(_as_dict(spec), path, first, defaults or {})

    def check(self) -> None:
        """Refuse what would not import or could not be called."""
        for path, spec in _code_specs(self.recipe):
            self._check(spec, path)

    def error(self, path: KeyPath, problem: str) -> RecipeError:
        return RecipeError(f"{self.loaded.where(path, self.stage.index)}: {dotted(path)}{problem}")

    def import_object(self, name: str, path: KeyPath) -> Any:
        module, _, attributes = name.partition(":")
        try:
            found = importlib.import_module(module)
        except TrainrelayError as error:
            raise self.error(path, f": cannot import {module}: {error}") from None
        except (Exception, SystemExit) as error:
            problem = self._explain_import_error(module, error)
            raise self.error(path, f": cannot import {module}: {problem}") from None
        file = getattr(found, "__file__", None)
        for attribute in attributes.split("."):
            if not hasattr(found, attribute):
                own = self.loaded.folders[0] / f"{module}.py"
                hint = suggestion(attribute, [key for key in dir(found) if key[0] != "_"])
                if own.exists() and str(own) != file:
                    hint = f"; a library's module of that name hides {own.name}, so rename the file"
                raise self.error(path, f": {module} has no {attribute}{hint}")
            found = getattr(found, attribute)
        return found

    def _call(
        self, spec: dict[str, Any], path: KeyPath, first: Any, defaults: Mapping[str, Any]
    ) -> Any:
        if "ref" in spec:
            return self.import_object(spec["ref"], (*path, "ref"))
        function = self.import_object(spec["target"], (*path, "target"))
        given = spec.get("args") or {}
        args = {key: self.resolve(value, (*path, "args", key)) for key, value in given.items()}
        if _takes_first(function, given, path):
            function = partial(function, self.values["optimizer"] if first is None else first)
        return function(**{**defaults, **args})

    def resolve(self, value: Any, path: KeyPath) -> Any:
        """`value`, with its placeholders replaced and its targets called."""
        if _is_code(value):
            return self._call(value, path, None, {})
        if isinstance(value, dict):
            return {key: self.resolve(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.resolve(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, str) or not (match := _PLACEHOLDER.fullmatch(value)):
            return value
        if match[1] != "$":
            return value[1:]
        name, *keys = match[2].split(".")
        if name not in self.values:
            raise self.error(path, f": {value} is not known, since data.train has no length")
        found = self.values[name]
        for key in keys:
            if isinstance(found, Mapping) and key in found:
                found = found[key]
            elif name in _WITH_ATTRIBUTES and (owner := _owner_of(key, found)) is not None:
                found = getattr(owner, key)
            else:
                what = _WITH_ATTRIBUTES.get(name, "the result of data.prepare")
                hint = suggestion(key, found) if isinstance(found, dict) else ""
                if path[0] == "processor" and self.recipe.processor and name != "data":
                    hint += ". Give the value here, or set processor: null to ship without one"
                raise self.error(path, f": {what} has no {key}{hint}")
        return found

    def _check(self, value: Any, path: KeyPath) -> None:
        if _is_code(value):
            kind = "ref" if "ref" in value else "target"
            found = self.import_object(value[kind], (*path, kind))
            if kind == "ref":
                return
            args = value.get("args") or {}
            self._check_call(found, args, path)
            for key, item in args.items():
                self._check(item, (*path, "args", key))
        elif isinstance(value, str) and (match := _PLACEHOLDER.fullmatch(value)):
            self._check_placeholder(match, path)
        else:
            name = children(value).get("target")
            if isinstance(name, str) and ("args" in value or self._is_importable(name)):
                raise self.error(path, " should have only target: module:name and args: {...}")
            for key, item in children(value).items():
                self._check(item, (*path, key))

    def _is_importable(self, name: str) -> bool:
        """A user's own argument may be named target, and hold any other text."""
        return _is_code({"target": name}) and bool(find_spec(re.split("[.:]", name)[0]))

    def _check_call(self, function: Any, args: dict[str, Any], path: KeyPath) -> None:
        if not callable(function):
            raise self.error((*path, "target"), " cannot be called; to use it as it is, write ref")
        if not (signature := _signature(function)):
            return
        first = [None] if _takes_first(function, args, path) else []
        where = (*path, "args")
        try:
            signature.bind(*first, **args)
        except TypeError as error:
            open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
            for key in () if open_ended else args.keys() - signature.parameters.keys():
                hint = suggestion(str(key), signature.parameters)
                raise self.error((*where, key), f": the target takes no {key}{hint}") from None
            raise self.error(where, f": {error}") from None

    def _check_placeholder(self, match: re.Match[str], path: KeyPath) -> None:
        if match[1] != "$":
            return
        name = match[2].partition(".")[0]
        written = name if name in _WITH_ATTRIBUTES else match[2]
        if name == "data":
            if self.recipe.data.prepare is None or path[:2] == ("data", "prepare"):
                raise self.error(path, f": {match[0]} needs a data.prepare that has run before it")
        elif written not in (visible := _PLACEHOLDERS_OF.get(_section_of(path), ())):
            known = ", ".join(f"${name}" for name in (*visible, "data.KEY"))
            raise self.error(
                path,
                f": no placeholder {match[0]} here; there are {known}. "
                f"For the text itself, write ${match[0]}",
            )
        elif name == "processor" and self.recipe.processor is None:
            raise self.error(path, ": $processor needs the section processor")

    def _explain_import_error(self, module: str, error: BaseException) -> str:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            folder = self.loaded.folders[0]
            hint = suggestion(module, [file.stem for file in folder.glob("*.py")])
            return f"there is no such module, beside the recipe or installed{hint}"
        if isinstance(error, SyntaxError):
            return f"{error.filename}:{error.lineno}: {error.msg}"
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        place = f"{frames[0].filename}:{frames[0].lineno}: " if frames else ""
        return f"{place}{type(error).__name__}: {error}"


def _as_dict(spec: CodeConfig | TargetConfig) -> dict[str, Any]:
    if isinstance(spec, CodeConfig) and spec.ref:
        return {"ref": spec.ref}
    return {"target": spec.target, "args": spec.args}


def _code_specs(section: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every target and ref of a recipe that is not inside another's args."""
    if isinstance(section, CodeConfig | TargetConfig):
        yield path, _as_dict(section)
        yield from _code_specs(getattr(section, "files", None), (*path, "files"))
    elif isinstance(section, BaseModel | list):
        for key, value in enumerate(section) if isinstance(section, list) else section:
            yield from _code_specs(value, (*path, key))


def _owner_of(attribute: str, value: Any) -> Any:
    """`value`, or the data set that it is a subset of, or the first that it joins."""
    while value is not None and not hasattr(value, attribute):
        value = getattr(value, "dataset", next(iter(getattr(value, "datasets", ())), None))
    return value


def _section_of(path: KeyPath) -> str:
    return dotted(path[:1] if path[0] in ("model", "objective") else path[:2])


def _is_code(value: Any) -> bool:
    if not isinstance(value, dict) or set(value) not in ({"ref"}, {"target"}, {"target", "args"}):
        return False
    name = value.get("ref", value.get("target"))
    named = isinstance(name, str) and re.fullmatch(r"\w+(\.\w+)*:[^\W\d][\w.]*", name)
    return bool(named) and isinstance(value.get("args") or {}, dict)


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # many functions written in C have none
        return None


def _takes_first(function: Callable[..., Any], args: dict[str, Any], path: KeyPath) -> bool:
    part = _section_of(path)
    signature = _signature(function)
    parameters = signature.parameters.values() if signature else ()
    first = next((p.name for p in parameters if p.kind in _POSITIONAL), None)
    if part == "train.scheduler" and first == "optimizer":
        return first not in args  # so that nested schedulers need not repeat $optimizer
    if part not in _FIRST or "args" in path:
        return False
    return not any(value == f"${name}" for name in _FIRST[part] for _, value in leaves(args))
