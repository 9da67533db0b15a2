"""Makes a process import the user's files from a snapshot, whatever the disk holds by now.

A module keeps the `__file__` that it has on disk, so that data beside it is still found and a
traceback still names the file to mend.
"""

import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from trainrelay.recipe.code.code_files import locate, name_of, spellings

Keep = Callable[[str, bytes], bytes]
"""It is given the name and content of a file that the snapshot lacks, and returns what to run."""


def install(
    snapshot: dict[str, bytes], folders: Sequence[Path], keep: Keep = lambda _, content: content
) -> None:
    """For the rest of this process's life. A file that `snapshot` lacks is added when imported."""
    if is_installed():
        return
    importer, original = _SnapshotImporter(snapshot, folders, keep), SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        return importer.compiled(fullname, self.path) or original(self, fullname)

    # A finder alone is not enough: editable installs and `spec_from_file_location` bypass it, but
    # they do use this loader.
    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), importer)
    sys.path.append(_SnapshotEntry(snapshot, folders))


def is_installed() -> bool:
    return any(isinstance(finder, _SnapshotImporter) for finder in sys.meta_path)


def follow_writes() -> Callable[[], dict[str, bytes]]:
    """From now on, a file that this process writes is imported from disk.

    Returns a function that gives those of them that differ from the snapshot's.
    """
    importer = next(finder for finder in sys.meta_path if isinstance(finder, _SnapshotImporter))

    def note(event: str, args: tuple[Any, ...]) -> None:
        if event == "os.rename" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
            path = str(args[1 if event == "os.rename" else 0])
            if path.endswith(".py"):
                importer.written.add(_normal(path))

    def rewritten() -> dict[str, bytes]:
        files = {name: locate(name, importer.folders) for name in importer.snapshot}
        return {
            name: content
            for name, file in files.items()
            if file in importer.written
            and file.is_file()
            and (content := file.read_bytes()) != importer.snapshot[name]
        }

    sys.addaudithook(note)
    return rewritten


class _SnapshotImporter:
    def __init__(self, snapshot: dict[str, bytes], folders: Sequence[Path], keep: Keep) -> None:
        self.snapshot, self.folders, self.keep = snapshot, folders, keep
        self.contents = {locate(name, folders): content for name, content in snapshot.items()}
        self.written: set[Path] = set()
        self.parents = {parent for file in self.contents for parent in file.parents}
        self.stems = {path.stem for path in (*self.contents, *self.parents)}
        self.libraries = set(sys.modules)
        """These were loaded before the user's code, as a torch that is built from source is."""

    def compiled(self, module: str, path: str) -> CodeType | None:
        if (content := self._content(module, _normal(path))) is None:
            return None
        code = compile(content, path, "exec", dont_inherit=True)
        # Tracebacks and TorchScript read a function's source from here. An entry without a time
        # is never compared with the disk.
        lines = [f"{line}\n" for line in importlib.util.decode_source(content).split("\n")]
        linecache.cache[path] = len(content), None, lines, path
        return code

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        """Searches as Python does, but as if each of the snapshot's files were still on disk."""
        if (stem := fullname.rpartition(".")[2]) not in self.stems:
            return None
        portions = []
        for entry in sys.path if path is None else path:
            folder = _normal(entry)
            for name in spellings([stem]):
                if folder / name in self.contents:
                    return importlib.util.spec_from_file_location(fullname, folder / name)
            if (found := PathFinder.find_spec(fullname, [entry])) and found.loader:
                return None
            if found or folder / stem in self.parents:
                portions.append(folder / stem)
        if all(portion.is_dir() for portion in portions):
            return None
        namespace = ModuleSpec(fullname, None, is_package=True)
        namespace.submodule_search_locations = list(map(str, portions))
        return namespace

    def _content(self, module: str, file: Path) -> bytes | None:
        if file in self.written:
            return file.read_bytes()
        if file not in self.contents and module.partition(".")[0] not in self.libraries:  # noqa: SIM102
            if name := name_of(file, self.folders):
                self.contents[file] = self.snapshot[name] = self.keep(name, file.read_bytes())
        return self.contents.get(file)


class _SnapshotEntry(str):
    """An entry of `sys.path` that takes the snapshot to a process that multiprocessing spawns.

    Such a process inherits no hooks, but it unpickles its parent's `sys.path` before all else.
    """

    __slots__ = ("folders", "snapshot")
    snapshot: dict[str, bytes]
    folders: Sequence[Path]

    def __new__(cls, snapshot: dict[str, bytes], folders: Sequence[Path]) -> "_SnapshotEntry":
        entry = super().__new__(cls, folders[0])
        entry.snapshot, entry.folders = snapshot, folders
        return entry

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_in_spawned, (self.snapshot, self.folders)


def _install_in_spawned(snapshot: dict[str, bytes], folders: Sequence[Path]) -> _SnapshotEntry:
    install(snapshot, folders)
    return _SnapshotEntry(snapshot, folders)


def _normal(path: str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100
