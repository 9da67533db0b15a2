"""Where a home was, and so where each path that it holds is now."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from trainrelay.disk.dirs import DATABASE
from trainrelay.errors import UsageError
from trainrelay.secrets import public_url
from trainrelay.store.base import key_of

_EXPERIMENT_FOLDER = "[0-9a-f]" * 8
_RUN_FILES = re.compile(rf".*/(artifacts/{_EXPERIMENT_FOLDER}/[0-9a-f]{{32}}/artifacts(/.*)?)")


class ExperimentRow(NamedTuple):
    name: str
    location: str | None
    is_ours: bool


@dataclass(frozen=True)
class PathMap:
    """Gives the new form of each kind of path that the databases hold."""

    old_homes: Sequence[Path]
    home: Path
    adopted: Mapping[Path, Path] = field(default_factory=dict)
    """The new place of each experiment's folder that lay outside the home."""

    def address(self, address: str) -> str:
        """The address of stored files. They may have moved beside the home, as ./mlruns does."""
        if (path := local_path(address)) is None:
            return address
        moved = self._moved_along(path)
        return _as_address(address, self._in_home(path) or (moved if _exists(moved) else None))

    def tag(self, address: str) -> str:
        """A tag is the user's own text, unless it is a URI in the home, as a trace's folder is."""
        path = local_path(address) if address.startswith("file:") else None
        return _as_address(address, path and self._in_home(path))

    def recipe_folder(self, folder: str) -> str:
        """It changes only if it moved with the home. Otherwise the code is still there."""
        moved = self._in_home(path := Path(folder)) or self._moved_along(path)
        return str(moved) if moved and _is_same_project(path, moved) else folder

    def _in_home(self, path: Path) -> Path | None:
        places = dict.fromkeys([*self.old_homes, self.home], self.home) | dict(self.adopted)
        # The deepest counts, because one of these folders may lie inside another.
        old = next((folder for folder in (path, *path.parents) if folder in places), None)
        return old and places[old] / path.relative_to(old)

    def _moved_along(self, path: Path) -> Path | None:
        """Where `path` is if a folder that holds both it and the home was moved or copied."""
        for old_home in self.old_homes:
            for old, new in _common_ancestors(old_home, self.home):
                if path.is_relative_to(old):
                    return new / path.relative_to(old)
        return None


def experiment_folder(home: Path, name: str) -> Path:
    return home / "artifacts" / key_of(name)[:8]


def is_home(folder: Path) -> bool:
    """Whether trainrelay has used `folder` as a home."""
    has_runs = any(folder.glob(f"artifacts/{_EXPERIMENT_FOLDER}/"))
    return has_runs or _exists(folder / "prefect/migrated")


def in_home(path: Path, home: Path) -> Path:
    """A run's files in `home`, whatever place of the home the database names.

    It may name another while the disk is read-only, or while a container sees it at another path.
    """
    found = not path.is_relative_to(home) and _RUN_FILES.fullmatch(str(path))
    return home / found[1] if found else path


def local_path(address: str | None) -> Path | None:
    """The absolute path that `address` is to MLflow, which unquotes a plain path too."""
    if not (address and address.startswith(("file:", "/"))):
        return None
    quoted = address if address.startswith("/") else urlsplit(address).path
    return Path(os.fsdecode(unquote_to_bytes(quoted)))


def find_old_homes(experiments: Sequence[ExperimentRow], home: Path) -> list[Path]:
    """The other folders that MLflow takes for the home."""
    inside: dict[Path, list[tuple[ExperimentRow, str]]] = {}
    for each in experiments:
        if (path := local_path(each.location)) and path.parent.name == "artifacts":
            inside.setdefault(path.parents[1], []).append((each, path.name))
    # Someone's own server may have its files in a folder named artifacts too, but numbers them.
    return sorted(
        folder
        for folder, held in inside.items()
        if folder != home
        and (
            any(each.is_ours and re.fullmatch(_EXPERIMENT_FOLDER, name) for each, name in held)
            or [name for _, name in held] == ["0"]
        )
    )


def map_paths(experiments: Sequence[ExperimentRow], home: Path) -> PathMap:
    """Refuses a copy that cannot be parted from its original."""
    paths = PathMap(find_old_homes(experiments, home), home)
    originals = [
        each for each in paths.old_homes if _exists(each / DATABASE) and not _same(each, home)
    ]
    for original in originals:
        _refuse_sharing(experiments, original, home)
    adopted = {}
    for each in experiments:
        old = local_path(each.location)
        if each.is_ours and old and paths.address(old.as_uri()) == old.as_uri():
            # Release 0.1.0 named a place under ./mlruns for each election, and never made it.
            unused = each.name.startswith("trainrelay ledger of ")
            if (originals or unused) and not old.is_relative_to(home):
                adopted[old] = experiment_folder(home, each.name)
    return replace(paths, adopted=adopted)


def _refuse_sharing(experiments: Sequence[ExperimentRow], original: Path, home: Path) -> None:
    def refusal(how: str, remedy: str) -> UsageError:
        return UsageError(
            f"{home} is a copy of {original}, but {how}, so each would damage the other; "
            f"{remedy}remove the one that you no longer want"
        )

    parts = [Path(DATABASE), Path("prefect"), Path("artifacts")]
    for each in (each for each in experiments if each.is_ours and each.location):
        if (path := local_path(each.location)) is None:
            raise refusal(f"both keep {each.name}'s files in {public_url(str(each.location))}", "")
        if path.is_relative_to(original):
            parts.append(path.relative_to(original))
    for part in parts:
        if _same(original / part, home / part):
            raise refusal(f"a link makes them share {part}", "copy it with `cp -aL`, or ")


def _common_ancestors(old: Path, new: Path) -> Iterator[tuple[Path, Path]]:
    """The folders that may have been moved with the home inside, innermost first."""
    while old.name and old.name == new.name:
        old, new = old.parent, new.parent
        yield old, new


def _is_same_project(old: Path, new: Path) -> bool:
    """That `new` exists says little: a home that is moved alone also lands in some folder."""
    before, now = ({each.name for each in folder.glob("[!.]*")} for folder in (old, new))
    sources = {name for name in before | now if name.endswith((".yaml", ".yml", ".py"))}
    if not _exists(old):
        return bool(sources)
    return _exists(new) and (before == now or bool((before & sources or before) & now))


def _exists(path: Path | None) -> bool:
    """The old place may be in a folder that this user cannot enter, where Path.exists raises."""
    return path is not None and os.access(path, os.F_OK)


def _same(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return False


def _as_address(address: str, path: Path | None) -> str:
    return address if path is None or path == local_path(address) else path.as_uri()
