"""The bounded part of the cache folder: downloads that can be fetched again.

An entry is a folder `KIND/NAME`. One that a live process uses is never evicted.
"""

import math
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from trainrelay.disk import dirs
from trainrelay.disk.folder_locks import LOCK, hold, remove_unless_held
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

    def add(self, entry: Path) -> None:
        lock = hold(entry)
        if earlier := self.locks.pop(entry, None):
            earlier.close()
        self.locks[entry] = lock
        if len(self.locks) > _HELD_BY_A_THREAD:
            self.locks.pop(next(iter(self.locks))).close()


_thread_locks = _ThreadLocks()


def folder(kind: Kind) -> Path:
    return dirs.cache() / kind


def use(kind: Kind, name: str) -> Path:
    """An entry, made if need be. It is held until this thread ends or has used several more."""
    _thread_locks.add(entry := folder(kind) / name)
    (entry / LOCK).touch()
    return entry


def trim() -> None:
    """Bring the cache within its limits, as far as live processes allow."""
    entries = [entry for kind in _MAX_ENTRIES for entry in _entries(kind)]
    for entry in to_evict(entries, _limit()):
        remove_unless_held(entry.path)


def to_evict(entries: Iterable[CacheEntry], limit: float) -> list[CacheEntry]:
    """What to evict: the most recently used stay. The newest of a kind stays however large."""
    kept: list[CacheEntry] = []
    evicted = []
    for entry in sorted(entries, key=lambda each: -each.used):
        alike = sum(each.kind == entry.kind for each in kept)
        fits = entry.bytes + sum(each.bytes for each in kept) <= limit
        if alike < _MAX_ENTRIES[entry.kind] and (fits or not alike):
            kept.append(entry)
        else:
            evicted.append(entry)
    return evicted


def _entries(kind: Kind) -> list[CacheEntry]:
    found = []
    for path in folder(kind).glob("*/"):
        with suppress(OSError):  # another process is evicting it, or is writing to it
            used = (path / LOCK if (path / LOCK).exists() else path).stat().st_mtime_ns
            size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            found.append(CacheEntry(kind, path, used, size))
    return found


def _limit() -> float:
    text = os.environ.get("TRAINRELAY_CACHE_GB") or str(_DEFAULT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UsageError(f"TRAINRELAY_CACHE_GB is a number of gigabytes, such as 10, not {text!r}")
