"""Deletes files that a run no longer needs. A store that refuses does not stop the run."""

import itertools
import logging
import posixpath
from collections.abc import Collection, Iterator

from trainrelay.checkpoint.format import manifest
from trainrelay.checkpoint.io_threads import THREADS, in_threads
from trainrelay.checkpoint.protocol import tags
from trainrelay.store.base import DeleteRefused, Files, Run

log = logging.getLogger(__name__)

_DELETIONS_A_THREAD = 64


class Deleter:
    def __init__(self, files: Files, warns: bool = True) -> None:
        self._files, self._warns = files, warns
        self.refusal: DeleteRefused | None = None
        self._proven: set[str] = set()
        """The folders from which a file has been seen to go."""
        self._refused: dict[str, int] = {}
        """For each folder that refuses, the number of files that it was last asked to delete."""

    def delete(self, paths: Collection[str]) -> set[str]:
        """Returns those that may still be there."""
        left: set[str] = set()
        for folder, own in _by_folder(paths):
            # A folder that refuses is asked less and less often, so that a long run stays fast.
            is_due = len(own) >= 2 * self._refused.get(folder, 0)
            if not (is_due and self._try(folder, own)):
                left.update(own)
        return left

    def _try(self, folder: str, paths: list[str]) -> bool:
        # Manifests first, so that a crash or a refusal leaves no checkpoint that lacks its shards.
        manifests = [path for path in paths if manifest.position_of(path)]
        others = [path for path in paths if not manifest.position_of(path)]
        try:
            if folder not in self._proven:
                self._prove(folder, (manifests or others).pop())
            for path in manifests:
                self._files.delete(path)
            threads = min(THREADS, 1 + len(others) // _DELETIONS_A_THREAD)
            in_threads(self._files.delete, others, threads)
        except DeleteRefused as refusal:
            if self._warns and not self.refusal:
                log.warning("%s. The run goes on, and leaves such files in the store", refusal)
            self.refusal, self._refused[folder] = refusal, len(paths)
            return False
        self._refused.pop(folder, None)
        return True

    def _prove(self, folder: str, path: str) -> None:
        """MLflow reports success when S3 has denied a delete, so only a listing can tell."""
        for _ in range(2):  # A late upload may have brought the file back once.
            self._files.delete(path)
            if path not in self._files.list(folder):
                self._proven.add(folder)
                return
        raise DeleteRefused(f"cannot delete {path}: the store took the request and kept the file")


def delete_unused(run: Run, paths: Collection[str]) -> None:
    """Delete `paths`, and say which of them are still there."""
    (deleter := Deleter(run.files, warns=False)).delete(paths)
    left = [p for folder, own in _by_folder(paths) for p in {*own} & {*run.files.list(folder)}]
    if left:
        tags.set_deletes_refused(run)
        reason = deleter.refusal or "the store kept them"
        log.warning("could not free %s: %s", describe_unused(left), reason)


def describe_unused(paths: Collection[str]) -> str:
    folders = ", ".join(folder for folder, _ in _by_folder(paths))
    return f"{len(paths)} unused {'file' if len(paths) == 1 else 'files'} in {folders}"


def _by_folder(paths: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    for folder, own in itertools.groupby(sorted(paths, key=posixpath.split), posixpath.dirname):
        yield folder, list(own)
