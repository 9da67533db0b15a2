"""Finds the files that the user's code will import later, from inside its functions."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from trainrelay.recipe.code.code_files import locate, name_of, spellings

_BY_NAME = ("import_module", "__import__")


def with_imports(snapshot: Mapping[str, bytes], folders: Sequence[Path]) -> dict[str, bytes]:
    """`snapshot`, and each file of `folders` that it may import, directly or not."""
    files, waiting = dict(snapshot), list(snapshot)
    while waiting:
        importing = waiting.pop()
        for module in _imports(files[importing], Path(importing).parts[:-1]):
            for length in range(1, len(module) + 1):
                for name in spellings(module[:length]):
                    file = locate(name, folders)
                    if name not in files and file.is_file() and name_of(file, folders):
                        files[name] = file.read_bytes()
                        waiting.append(name)
    return files


def _imports(content: bytes, package: Sequence[str]) -> Iterator[list[str]]:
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
