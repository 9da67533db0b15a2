"""The copy of the user's Python files that a run keeps, for a machine that lacks them."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainrelay import places
from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.errors import TrainrelayError
from trainrelay.store.interface import Run
from trainrelay.store.local_files import write_durably

if TYPE_CHECKING:
    from trainrelay.runs.context import RunContext

log = logging.getLogger(__name__)

_FOLDER = "code"


def digest(context: "RunContext") -> str:
    """The SHA-256 of the code in use."""
    files = context.source.code or {}
    parcel = {name: file.read_bytes().decode("latin-1") for name, file in files.items()}
    return hashlib.sha256(json.dumps(parcel, sort_keys=True).encode()).hexdigest()


def note_attempt(context: "RunContext") -> None:
    context.run.record(f"code.attempt.{context.attempt:04d}", digest(context))


def changed_since(context: "RunContext", checkpoint: Checkpoint) -> bool:
    """Whether the code in use is other than the code that trained `checkpoint`."""
    trained = context.run.info().records.get(f"code.attempt.{checkpoint.attempt:04d}")
    return trained not in (None, digest(context))


def store(run: Run, files: Mapping[str, Path]) -> None:
    """A file may change, or no bug could be mended. That may change the result, so it is said."""
    present = set(run.files.list(_FOLDER))
    for name, file in files.items():
        path, content = f"{_FOLDER}/{name}", file.read_bytes()
        if path in present:
            if run.files.get(path) == content:
                continue
            log.warning("%s has changed since the run last used it; it goes on with this one", file)
        run.files.put(path, content)


def completed(run: Run, folders: Sequence[Path]) -> list[Path]:
    """`folders`, and after them one with the stored files if they lack any."""
    names = _names(run)
    if all(_local(name, folders) for name in names):
        return list(folders)
    return [*folders, _copy(run, names)]


def as_stored(run: Run, folders: Sequence[Path]) -> list[Path]:
    """For a node of a cluster: `folders` if they hold the very code that the run last stored."""
    names = _names(run)
    files = {name: _local(name, folders) for name in names}
    if folders[0].is_dir() and all(
        file and file.read_bytes() == run.files.get(f"{_FOLDER}/{name}")
        for name, file in files.items()
    ):
        return list(folders)
    return [_copy(run, names) if names else Path.cwd(), *folders]


def _names(run: Run) -> list[str]:
    return [path.removeprefix(f"{_FOLDER}/") for path in run.files.list(_FOLDER)]


def _local(name: str, folders: Sequence[Path]) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _copy(run: Run, names: Sequence[str]) -> Path:
    folder = places.cache() / _FOLDER / run.run_id
    log.info("some of the run's code is not on this machine; its stored copy goes to %s", folder)
    for name in names:
        file = Path(os.path.normpath(folder / name))
        inside = file.is_relative_to(folder)
        if inside and (content := run.files.get(f"{_FOLDER}/{name}")) is not None:
            try:
                write_durably(file, content)
            except OSError as error:
                problem = f"cannot copy the run's code to {folder}: {error.strerror}"
                raise TrainrelayError(f"{problem}; set XDG_CACHE_HOME") from None
    return folder
