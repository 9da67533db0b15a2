"""Reads YAML text as plain data, and remembers the line that each key is on.

It works on the parser's events, so that it can refuse deep nesting and runaway aliases before any
memory has been spent on them.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.reader import ReaderError

from trainrelay.errors import RecipeError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000

KeyPath = tuple[Any, ...]

_TAG = "tag:yaml.org,2002:"
_TYPED = {_TAG + name for name in ("null", "bool", "int", "float")}
# YAML 1.2 reads these as text, but most people mean a boolean, and the text "no" is truthy.
_AMBIGUOUS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


@dataclass
class Document:
    data: Any
    places: dict[KeyPath, str]


def children(data: Any) -> dict[Any, Any]:
    """The items of a map or a list, by key or index. Any other value has none."""
    if isinstance(data, list):
        return dict(enumerate(data))
    return data if isinstance(data, dict) else {}


def leaves(data: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value that is no map or list, with the keys that lead to it."""
    if not isinstance(data, dict | list):
        yield path, data
    for key, item in children(data).items():
        yield from leaves(item, (*path, key))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def read_file(path: Path, label: str) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"{label}: cannot read the recipe: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise RecipeError(f"{label}: the recipe is over the limit of 1 MiB")
    document = _YamlReader(label).read(content, ())
    if document.data is None:
        raise RecipeError(f"{label}:1: the recipe is empty; it needs name, model, data and train")
    if not isinstance(document.data, dict):
        raise RecipeError(f"{label}:1: a recipe is a map of keys such as name, model and data")
    return document


def read_value(text: str, path: KeyPath, label: str) -> Document:
    """A value from the command line. Only a list, a map or a quoted text is parsed as YAML."""
    reader = _YamlReader(label, numbered=False)
    if len(path) > MAX_DEPTH:
        raise RecipeError(f"{label}: nested deeper than the limit of {MAX_DEPTH} levels")
    if text.lstrip().startswith(("[", "{", "'", '"')):
        return reader.read(text.encode(errors="surrogateescape"), path)
    return Document(reader.plain(text.strip(), path, label), {path: label})


class _YamlReader:
    def __init__(self, label: str, numbered: bool = True) -> None:
        self.label = label
        self.numbered = numbered
        self.yaml = YAML(typ="safe", pure=True)
        self.places: dict[KeyPath, str] = {}
        self.anchors: dict[str, tuple[Any, int, int, int]] = {}
        self.values = self.characters = self.deepest = 0

    def read(self, content: bytes, path: KeyPath) -> Document:
        data, started = None, False
        self.places[path] = self.place(0)
        try:
            self.events = self.yaml.parse(content)
            for event in self.events:
                if isinstance(event, events.DocumentStartEvent):
                    found = self.value(next(self.events), path)
                    if started and found is not None:
                        problem = "a recipe is one YAML document, but here is a second"
                        raise self.error(event, problem)
                    data, started = data if started else found, True
        except MarkedYAMLError as error:
            raise RecipeError(self.malformed(error, content)) from None
        except ReaderError as error:
            place = self.place(content.count(b"\n", 0, error.position))
            problem = f"not UTF-8 text ({error.reason}); save it as UTF-8"
            raise RecipeError(f"{place}: {problem}") from None
        return Document(data, self.places)

    def value(self, event: Any, path: KeyPath) -> Any:
        if isinstance(event, events.AliasEvent):
            return self.alias(event, path)
        values, characters, deepest = self.values, self.characters, self.deepest
        self.deepest = 0
        self.count(event, 1, len(getattr(event, "value", "")), len(path))
        if event.tag not in (None, _TAG + "str"):
            raise self.error(event, f"YAML tags such as {event.tag} are not allowed")
        if isinstance(event, events.MappingStartEvent):
            found: Any = self.mapping(path)
        elif isinstance(event, events.SequenceStartEvent):
            found = self.sequence(path)
        else:
            found = self.scalar(event, path)
        if event.anchor:
            grown = self.values - values, self.characters - characters, self.deepest - len(path)
            self.anchors[event.anchor] = (found, *grown)
        self.deepest = max(self.deepest, deepest)
        return found

    def alias(self, event: Any, path: KeyPath) -> Any:
        if event.anchor not in self.anchors:
            raise self.error(event, f"*{event.anchor} names no anchor that ends above it")
        found, values, characters, depth = self.anchors[event.anchor]
        self.count(event, values, characters, len(path) + depth)
        return copy.deepcopy(found)

    def mapping(self, path: KeyPath) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        while not isinstance(event := next(self.events), events.MappingEndEvent):
            if not isinstance(event, events.ScalarEvent):
                raise self.error(event, "a key must be a name or a number")
            key = self.scalar(event, ())
            here = (*path, key)
            if key in own:
                problem = f"repeated key {dotted(here)}; it is also at {self.places[here]}"
                raise self.error(event, problem)
            self.places[here] = self.place(event.start_mark.line)
            own[key] = self.value(next(self.events), here)
        merged = own.pop("<<", [])
        for inherited in merged if isinstance(merged, list) else [merged]:
            if not isinstance(inherited, dict):
                raise RecipeError(f"{self.places[*path, '<<']}: << takes maps")
            own = inherited | own
        return own

    def sequence(self, path: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self.events), events.SequenceEndEvent):
            here = (*path, len(items))
            self.places[here] = self.place(event.start_mark.line)
            items.append(self.value(event, here))
        return items

    def scalar(self, event: Any, path: KeyPath) -> Any:
        if event.style or event.tag:
            return event.value
        return self.plain(event.value, path, self.place(event.start_mark.line))

    def plain(self, text: str, path: KeyPath, place: str) -> Any:
        meant = "null" if text == "None" else _AMBIGUOUS.get(text.lower())
        if meant and "args" in path:
            raise RecipeError(
                f'{place}: {dotted(path)} is ambiguous: write {meant}, or "{text}" for the text'
            )
        tag = self.yaml.resolver.resolve(ScalarNode, text, (True, False))
        if str(tag) not in _TYPED:
            return text
        try:
            return self.yaml.constructor.construct_object(ScalarNode(tag, text))
        except (ValueError, IndexError):
            raise RecipeError(f"{place}: cannot read {text[:40]} as a number; quote it") from None

    def count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self.error(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            problem = f"over the limit of {MAX_VALUES:,} values or 1 MiB, with aliases expanded"
            raise self.error(event, problem)

    def malformed(self, error: MarkedYAMLError, content: bytes) -> str:
        line = error.problem_mark.line
        message = f"{self.place(line)}: malformed YAML: {error.problem}"
        if error.context and error.context_mark and error.context_mark.line != line:
            message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
        text = b"".join(content.splitlines()[line : line + 1])
        if b"${" in text:
            return message + '; inside {...} or [...], quote variables: "${NAME}"'
        if b"\t" in text:
            return message + "; indent with spaces, not tabs"
        return message

    def place(self, line: int) -> str:
        return f"{self.label}:{line + 1}" if self.numbered else self.label

    def error(self, event: Any, message: str) -> RecipeError:
        return RecipeError(f"{self.place(event.start_mark.line)}: {message}")
