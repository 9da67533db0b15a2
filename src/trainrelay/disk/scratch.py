"""Temporary folders that do not outlive their process, even one that is killed."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainrelay.disk.folder_locks import hold, remove_unless_held

_PREFIX = "trainrelay-scratch-"


@contextmanager
def scratch_folder(purpose: str, parent: Path | None = None) -> Iterator[Path]:
    """An empty, private folder in `parent`, which is by default the system's temporary folder."""
    clear_abandoned(parent)
    outer = (parent or Path(tempfile.gettempdir())) / f"{_PREFIX}{purpose}-{uuid.uuid4().hex}"
    try:
        with hold(outer):
            (folder := outer / "files").mkdir()
            yield folder
    finally:
        shutil.rmtree(outer, ignore_errors=True)


def scratch_folders(purpose: str) -> list[Path]:
    """Those of any process that are in the system's temporary folder."""
    return list(Path(tempfile.gettempdir()).glob(f"{_PREFIX}{purpose}-*/files"))


def clear_abandoned(parent: Path | None = None) -> None:
    """Remove the scratch folders of processes that have died."""
    with suppress(OSError):
        for folder in (parent or Path(tempfile.gettempdir())).glob(f"{_PREFIX}*"):
            remove_unless_held(folder)
