"""The folder that a function's own checkpoint files go in."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from trainrelay.disk import dirs
from trainrelay.errors import StateError, TrainrelayError


class FolderState:
    """Its state has each file as a tensor of bytes, so it is stored and verified like a model."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def state_dict(self) -> dict[str, torch.Tensor | None]:
        paths = sorted(self.path.rglob("*"))
        return {path.relative_to(self.path).as_posix(): _content(path) for path in paths}

    def load_state_dict(self, state: Mapping[str, torch.Tensor | None]) -> None:
        for name, content in state.items():
            path = (self.path / name).resolve()
            if not path.is_relative_to(self.path):
                raise StateError(f"the checkpoint names a file outside its folder: {name}")
            if content is None:
                path.mkdir()
            else:
                content.numpy().tofile(path)


@contextmanager
def empty_folder(run_id: str, attempt: int) -> Iterator[FolderState]:
    """Its path is the same in every attempt, because trainers write that path into their files."""
    root = dirs.cache().resolve() / "work"
    path = root / run_id
    with ExitStack() as stack:
        try:
            # Held for the sweep too, whose locks would otherwise pass for a live attempt's.
            with FileLock(root / ".sweep"):
                _clear_abandoned(root)
                try:
                    stack.enter_context(FileLock(f"{path}.lock", blocking=False))
                except Timeout:  # an earlier attempt still lives on this machine
                    path = root / f"{run_id}-{attempt}"
                    stack.enter_context(FileLock(f"{path}.lock"))
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
        except OSError as error:
            problem = f"cannot make the run's folder {path}: {error.strerror}"
            raise TrainrelayError(f"{problem}; set XDG_CACHE_HOME") from None
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        yield FolderState(path)


def _clear_abandoned(root: Path) -> None:
    """Remove the folders that killed attempts have left, of any run."""
    for lock in root.glob("*.lock"):
        with suppress(OSError), FileLock(lock, blocking=False):  # Timeout is an OSError.
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink()


def _content(path: Path) -> torch.Tensor | None:
    if path.is_file():
        return torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    if path.is_symlink() or not path.is_dir():
        raise StateError(f"cannot commit {path}: it is neither a file nor a real folder")
    return None
