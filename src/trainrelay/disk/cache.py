"""The bounded part of the cache folder: downloads that can be fetched again.

An entry is a folder `KIND/NAME`. One that a live process uses is never evicted.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from trainrelay.disk import dirs
from trainrelay.disk.folder_locks import LOCK, hold, remove_unless_held
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import UsageError

Kind = Literal["weights", "exports", "artifacts"]

_DEFAULT_GB = 10
# Weights are read again by the next run. An export stays only so that the `path` that a command
# printed can be opened afterwards, and nothing reads the other artifacts twice.
_MAX_ENTRIES: dict[Kind, float] = {"weights": math.inf, "exports": 3, "artifacts": 0}
# More than any one job has open at once, and few enough for a process that does many runs.
_HELD_BY_A_THREAD = 4


class CacheEntry(NamedTuple):
    kind: Kind
    path: Path
    used: int
    bytes: int


class _ThreadLocks(threading.local):
    def __init__(self) -> None:
        self.locks: dict[Path, BinaryIO] = {}


_thread_locks = _ThreadLocks()


def folder(kind: Kind) -> Path:
    return dirs.cache() / kind


def use(kind: Kind, name: str) -> Path:
    """An entry, made if need be. It is held until this thread ends or has used several more."""
    entry, locks = folder(kind) / name, _thread_locks.locks
    lock = hold(entry)
    if earlier := locks.pop(entry, None):
        earlier.close()
    locks[entry] = lock
    if len(locks) > _HELD_BY_A_THREAD:
        locks.pop(next(iter(locks))).close()
    (entry / LOCK).touch()
    return entry


def find(kind: Kind, name: str, path: str) -> Path | None:
    """The file at `path` in an entry, which is then held."""
    with suppress(OSError):  # the cache cannot be used
        if (file := folder(kind) / name / path).is_file():
            use(kind, name)
            return file if file.is_file() else None  # it may have been evicted meanwhile
    return None


def fill(kind: Kind, name: str, path: str, write_into: Callable[[Path], Path]) -> Path:
    """Put a file at `path` in an entry. `write_into` writes it into a folder, and returns it."""
    file = use(kind, name) / path
    trim()  # first, since the file may need the room
    with scratch_folder("download", dirs.cache()) as scratch:
        written = write_into(scratch)
        file.parent.mkdir(parents=True, exist_ok=True)
        written.replace(file)
    trim()
    return file


def trim() -> None:
    """Evict the least recently used. The newest of a kind stays however large it is."""
    limit = _limit()
    entries = [entry for kind in _MAX_ENTRIES for entry in _entries(kind)]
    kept: list[CacheEntry] = []
    for entry in sorted(entries, key=lambda each: -each.used):
        alike = sum(each.kind == entry.kind for each in kept)
        fits = entry.bytes + sum(each.bytes for each in kept) <= limit
        if alike < _MAX_ENTRIES[entry.kind] and (fits or not alike):
            kept.append(entry)
        else:
            remove_unless_held(entry.path)


def _entries(kind: Kind) -> Iterator[CacheEntry]:
    for path in folder(kind).glob("*/"):
        with suppress(OSError):  # another process is evicting it, or is writing to it
            used = (path / LOCK if (path / LOCK).exists() else path).stat().st_mtime_ns
            size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            yield CacheEntry(kind, path, used, size)


def _limit() -> float:
    text = os.environ.get("TRAINRELAY_CACHE_GB") or str(_DEFAULT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UsageError(f"TRAINRELAY_CACHE_GB is a number of gigabytes, such as 10, not {text!r}")
