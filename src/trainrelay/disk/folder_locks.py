"""Folders that are safe from removal for as long as a live process holds them.

The hold is a lock on a file inside, which the system releases however the process ends.
"""

import fcntl
import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

LOCK = ".lock"


def hold(folder: Path) -> BinaryIO:
    """Make `folder` if need be, and hold it until the result is closed. Many may hold one."""
    while True:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # it was removed just now
            if lock := _locked(folder, fcntl.LOCK_SH):
                return lock


def remove_unless_held(folder: Path) -> bool:
    """Return whether it is gone. Another user's folder stays, and so does a link's target."""
    with suppress(OSError):
        own = folder.lstat().st_uid == os.geteuid() and not folder.is_symlink()
        if own and (lock := _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)):
            with lock:
                for entry in folder.iterdir():
                    if entry.is_dir() and not entry.is_symlink():
                        shutil.rmtree(entry)
                    elif entry.name != LOCK:
                        entry.unlink()
                # Last, because the next holder may begin to write as soon as this is gone.
                (folder / LOCK).unlink()
            folder.rmdir()
    return not folder.exists()


def _locked(folder: Path, how: int) -> BinaryIO | None:
    """None if whoever had the lock before has removed the folder."""
    with ExitStack() as to_close:
        lock = to_close.enter_context((folder / LOCK).open("a+b"))
        fcntl.flock(lock, how)
        if os.path.samestat(os.fstat(lock.fileno()), (folder / LOCK).stat()):
            to_close.pop_all()
            return lock
    return None
