"""The files that a person means in a folder of data."""

from collections.abc import Iterator
from pathlib import Path

from trainrelay.errors import DataError
from trainrelay.model_zoo._splits import composed

_MADE_BY_SYSTEMS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def as_path(given: str | Path) -> Path:
    # With DATA=2024, the recipe hands over a number.
    return Path(str(given)).expanduser()


def visible(folder: Path) -> list[Path]:
    """What is in `folder`, in the same order on every file system."""
    try:
        paths = [
            path
            for path in folder.iterdir()
            if not path.name.startswith(".") and path.name not in _MADE_BY_SYSTEMS
        ]
    except OSError as error:
        raise DataError(f"cannot list the folder {folder}: {error.strerror}") from None
    return sorted(paths, key=lambda path: (composed(path.stem), path.suffix.lower(), path.name))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every visible file under `folder`, through links too."""
    real = folder.resolve()
    if real in above:
        raise DataError(f"{folder} links back to {real}, which holds it; remove the link")
    for path in visible(folder):
        if path.is_dir():
            yield from walk(path, (*above, real))
        else:
            yield path


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
