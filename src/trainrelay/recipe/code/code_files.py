"""Which Python files are the user's own, and the names under which a run keeps them."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

_UP = "_up_"
"""Stands for `..` in the name of a file outside the recipe's folders."""

_PYTHON, _TRAINRELAY = Path(os.__file__).parent, Path(__file__).parents[2]
# Hidden folders hold caches and environments. MLflow cannot store a name with #, ? or %.
_NOT_OWN = re.compile(r"(^|/)(\.|(site|dist)-packages/)|[#?%]")
_BY_NAME = ("import_module", "__import__")


def locate(name: str, folders: Sequence[Path]) -> Path:
    """Where the file of this name is, or would be if this machine had it."""
    parts = [".." if part == _UP else part for part in name.split("/")]
    places = [Path(os.path.normpath(folder.joinpath(*parts))) for folder in folders]
    present = [place for place in places if place.is_file()]
    return (present or [place for place in places if place.parent.is_dir()] or places)[0]


def name_of(file: Path, folders: Sequence[Path]) -> str | None:
    """The name that `locate` finds `file` by, or None if it belongs to an installed library."""
    if file.is_relative_to(_PYTHON) or file.is_relative_to(_TRAINRELAY):
        return None
    inside = [file.relative_to(each).as_posix() for each in folders if file.is_relative_to(each)]
    parts = os.path.relpath(file, folders[0]).split("/")
    for name in (*inside, "/".join(_UP if part == ".." else part for part in parts)):
        if not _NOT_OWN.search(name) and locate(name, folders) == file:
            above = [each for each in file.parents if not folders[0].is_relative_to(each)]
            return None if any(map(_holds_libraries, above)) else name
    return None


def spellings(module: Sequence[str]) -> tuple[str, str]:
    """The two names that a module's file may have, in the order in which Python tries them."""
    return "/".join([*module, "__init__.py"]), "/".join(module) + ".py"


def with_imports(snapshot: Mapping[str, bytes], folders: Sequence[Path]) -> dict[str, bytes]:
    """`snapshot`, and each file of `folders` that it may import, even from inside a function."""
    files, waiting = dict(snapshot), list(snapshot)
    while waiting:
        importing = waiting.pop()
        for module in imports_in(files[importing], Path(importing).parts[:-1]):
            for length in range(1, len(module) + 1):
                for name in spellings(module[:length]):
                    file = locate(name, folders)
                    if name not in files and file.is_file() and name_of(file, folders):
                        files[name] = file.read_bytes()
                        waiting.append(name)
    return files


def imports_in(content: bytes, package: Sequence[str]) -> Iterator[list[str]]:
    """The parts of each dotted name that the source may import."""
    try:
        tree = ast.parse(content)
    except SyntaxError:  # reported with its traceback if the file is ever imported
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name.split(".") for alias in names)
            case ast.ImportFrom(module, names, level):
                base = _absolute(module or "", level, package)
                yield from ([*base, alias.name] for alias in names)
            case ast.Call(
                ast.Name(function) | ast.Attribute(attr=function), [ast.Constant(str(text)), *_]
            ) if function in _BY_NAME:
                module = text.lstrip(".")
                yield _absolute(module, len(text) - len(module), package)


def _absolute(module: str, level: int, package: Sequence[str]) -> list[str]:
    base = package[: len(package) - level + 1] if level else ()
    return [*base, *filter(None, module.split("."))]


@cache
def _holds_libraries(folder: Path) -> bool:
    """As one does that `pip install --target` has filled."""
    return any(folder.glob("*.dist-info"))
