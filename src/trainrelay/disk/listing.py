"""Lists a folder of data without the system's own files."""

from collections.abc import Iterator
from pathlib import Path
from unicodedata import normalize

from trainrelay.errors import DataError

_MADE_BY_SYSTEMS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def list_visible(folder: Path) -> list[Path]:
    """What is in `folder`, in the same order on every file system."""
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise DataError(f"cannot list the folder {folder}: {error.strerror}") from None
    paths = [path for path in paths if path.name not in _MADE_BY_SYSTEMS]
    return sorted(
        paths, key=lambda path: (normalize("NFC", path.stem), path.suffix.lower(), path.name)
    )


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every visible file under `folder`, through links too."""
    real = folder.resolve()
    if real in above:
        raise DataError(f"{folder} links back to {real}, which holds it; remove the link")
    for path in list_visible(folder):
        if path.is_dir():
            yield from walk(path, (*above, real))
        else:
            yield path
