"""Where trainrelay keeps things on this machine."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from trainrelay.errors import Outage, TrainrelayError

DATABASE = "mlflow.db"  # the file of a home's MLflow store
_NEARLY_NOTHING_BYTES = 1 << 20


def home() -> Path:
    """The folder of the embedded stores. Whoever writes there calls `make_home` instead."""
    return Path(os.environ.get("TRAINRELAY_HOME") or ".trainrelay").expanduser().resolve()


def make_home(folder: Path | None = None) -> Path:
    """The home, which exists from now on. A new one is private, and git passes over it.

    A folder that holds something already keeps its mode: its owner may have shared it on purpose.
    """
    folder = folder or home()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if all(each.name == "lost+found" for each in folder.iterdir()):
            with suppress(PermissionError):  # a mounted volume may belong to another user
                folder.chmod(0o700)
            (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise Outage(f"cannot create {folder}: {error.strerror}; set TRAINRELAY_HOME") from error
    return folder


def is_full(folder: Path) -> bool:
    """SQLite reports a full disk in several ways, such as a file that it cannot open."""
    with suppress(OSError):
        return shutil.disk_usage(folder).free < _NEARLY_NOTHING_BYTES
    return False


@contextmanager
def full_disk_named(folder: Path) -> Iterator[None]:
    """Blame an error on `folder`'s disk if that is full: a server there only answers 500."""
    try:
        yield
    except Exception as error:
        has_own_cause = isinstance(error, TrainrelayError) and type(error) is not TrainrelayError
        if has_own_cause or not is_full(folder):
            raise
        raise Outage(f"cannot write to {folder}: No space left on device; free some") from error


def cache() -> Path:
    """The folder for downloads."""
    return platformdirs.user_cache_path("trainrelay")
