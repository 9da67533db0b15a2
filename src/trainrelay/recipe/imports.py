"""Finds the Python files that a recipe imports from its own folders."""

import ast
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path


def own_files(modules: Iterable[str], folders: Sequence[Path]) -> dict[str, Path]:
    """The files behind `modules` and all that they import, by their path inside the folder.

    Loaded modules cover dynamic imports, and the source covers imports inside functions.
    """
    files: dict[str, Path] = {}
    loaded = [name for name, module in list(sys.modules.items()) if _is_own(module, name, folders)]
    waiting = [*modules, *loaded]
    while waiting:
        parts = waiting.pop().split(".")
        for length in range(1, len(parts) + 1):
            for name in _file_names(parts[:length]):
                file = next((f / name for f in folders if (f / name).is_file()), None)
                if file and name not in files and parts[0] != "trainrelay":
                    files[name] = file
                    waiting += _imports(file, Path(name).parts[:-1])
    return files


def _file_names(parts: Sequence[str]) -> tuple[str, str]:
    return "/".join(parts) + ".py", "/".join([*parts, "__init__.py"])


def _is_own(module: object, name: str, folders: Sequence[Path]) -> bool:
    file = vars(module).get("__file__") if isinstance(module, type(sys)) else None
    names = _file_names(name.split("."))
    return any(file == f"{folder}/{each}" for folder in folders for each in names)


def _imports(file: Path, package: Sequence[str]) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # reported with its traceback if the file is ever imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1]] if node.level else []
            base += [node.module] if node.module else []
            yield from (".".join([*base, alias.name]) for alias in node.names)
