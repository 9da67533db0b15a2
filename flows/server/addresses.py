"""Where the pages of the embedded stores are, or were when they were last served."""

import json
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainrelay.disk import dirs
from trainrelay.process.tether import HOST
from trainrelay.store.local_files import write_durably

_USUAL = {"prefect": f"http://{HOST}:4200", "mlflow": f"http://{HOST}:5000"}

apis_without_ui: set[str] = set()
"""The API addresses of this process's embedded Prefect servers that serve no pages."""

MLFLOW_VIEW = "#/experiments?workflowType=machine_learning"
"""Without it, MLflow's front page is the one for language-model traces."""

_FILE = "pages.json"


def lock_file() -> Path:
    """The command that serves the pages holds this lock."""
    return dirs.make_home() / "pages.lock"


def read() -> dict[str, str]:
    return _USUAL | _written()


def _written() -> dict[str, str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return dict(json.loads((dirs.home() / _FILE).read_bytes()))
    return {}


def write(urls: dict[str, str]) -> None:
    write_durably(dirs.make_home() / _FILE, json.dumps(urls).encode())


def is_served(name: str, url: str) -> bool:
    """Whether this home's server is at `url` now. After it has stopped, anyone's may be there."""
    server = url.replace("//localhost:", f"//{HOST}:").rstrip("/").removesuffix("/api")
    if not url or server != _written().get(name):
        return False
    try:
        with FileLock(lock_file(), timeout=0):
            return False
    except Timeout:
        return True
