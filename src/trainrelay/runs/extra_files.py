"""The files that `export.files` and `processor.files` ship. Nothing here imports torch."""

import shutil
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

from trainrelay import secrets
from trainrelay.artifact.processor_runtime import PROCESSOR_FOLDER
from trainrelay.artifact.schema import LOADER_FOLDER, RESERVED
from trainrelay.leaks import find_leak
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.reader import KeyPath


def list_path(source: Path) -> tuple[dict[str, Path], list[str]]:
    """What a file or folder ships, by its name in the export, and what is left out of it."""
    if source.is_dir():
        return list_folder(source, f"{source.resolve().name}/")
    return {source.name: source}, []


def list_folder(folder: Path, prefix: str = "") -> tuple[dict[str, Path], list[str]]:
    """Hidden files and folders stay out, since .env and .git are where credentials are kept."""
    files, left_out = {}, []
    for name, path in _walk(folder, prefix, (folder.resolve(),)):
        if _is_hidden(path.name):
            left_out.append(name)
        else:
            files[name] = path
    return files, left_out


def list_configured_files(
    builder: Builder,
    scanned: Container[str] = (),
    key: tuple[str, str] = ("export", "files"),
    taken: Iterable[str] = (),
) -> tuple[dict[str, Path], list[str]]:
    """As `list_path`, for every entry that is a path. Refuses one that cannot ship."""
    files: dict[str, Path] = {}
    left_out: list[str] = []
    for index, entry in enumerate(getattr(builder.recipe, key[0]).files):
        if not isinstance(entry, str):
            continue
        try:
            if not (source := Path(entry).expanduser()).exists():
                problem: str | None = f"there is no file {entry}"
            else:
                added, hidden = list_path(source)
                problem = find_problem(added, [*files, *taken], _reserved(builder, key), scanned)
                files, left_out = files | added, left_out + hidden
        except OSError as error:
            problem = f"cannot read {error.filename}: {error.strerror}"
        if problem:
            raise builder.error((*key, index), f": {problem}")
    return files, left_out


def run_target(
    builder: Builder, path: KeyPath, folder: Path, present: Iterable[str]
) -> tuple[dict[str, Path], list[str]]:
    """As `list_path`, for what the target at `path` writes. Refuses what cannot ship."""
    builder.build(*path, first=folder)
    written, hidden = list_folder(folder)
    if problem := find_problem(written, present, _reserved(builder, path)):
        raise builder.error(path, f": {problem}")
    return written, hidden


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


def find_problem(
    added: Mapping[str, Path],
    present: Iterable[str],
    reserved: Container[str],
    scanned: Container[str] = (),
) -> str | None:
    """What keeps `added` from shipping beside the files that are named `present`."""
    files = set(present)
    folders = {str(folder) for name in files for folder in Path(name).parents}
    for name, path in added.items():
        above = {str(folder) for folder in Path(name).parents}
        if name.partition("/")[0] in reserved or name in files or name in folders or above & files:
            return f"the name {name} is taken; put it in a folder"
        if not path.is_file():
            return f"{name} is no file: it is a link that leads nowhere or in a circle, or a device"
    unscanned = {name: path for name, path in added.items() if name not in scanned}
    leak = find_leak(unscanned, secrets.distinctive_secrets())
    return leak and f"{leak}, and would ship with the model; take it out"


def _reserved(builder: Builder, key: KeyPath) -> set[str]:
    if key[0] == "processor":
        return set()
    return RESERVED | ({PROCESSOR_FOLDER, LOADER_FOLDER} if builder.recipe.processor else set())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.endswith(".env") or name == "__pycache__"


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
    """Links are followed, as a Hub snapshot is made of them."""
    for path in sorted(folder.iterdir()):
        name = path.name
        if path.is_dir() and not _is_hidden(name) and (real := path.resolve()) not in above:
            yield from _walk(path, f"{prefix}{name}/", (*above, real))
        else:
            yield f"{prefix}{name}", path
