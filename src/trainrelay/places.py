"""Where trainrelay keeps things on this machine."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from trainrelay.errors import Outage

DATABASE = "mlflow.db"
"""MLflow's, in a home."""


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


def cache() -> Path:
    """The folder for downloads."""
    return platformdirs.user_cache_path("trainrelay")
