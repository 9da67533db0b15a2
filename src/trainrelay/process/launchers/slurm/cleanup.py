"""Leaves neither a job nor its folder behind. A job's folder has the job's name."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trainrelay.errors import Killed
from trainrelay.process.launchers.slurm import commands
from trainrelay.process.launchers.slurm.mailbox import LEASE_SECONDS, ORDERS
from trainrelay.process.tether import start_tethered

# A job on a node that has stopped answering stays in the queue until someone sees to the node.
_END_SECONDS = 180
_EXIT_SECONDS = 10


@contextmanager
def cleaned_up(folder: Path) -> Iterator[None]:
    """A process of its own cleans up once the block has ended, or this process has been killed."""
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    cleaner = start_tethered(__name__, str(folder), **silent)
    try:
        yield
    finally:
        with suppress(subprocess.TimeoutExpired):  # It goes on alone.
            cleaner.communicate(timeout=_EXIT_SECONDS)


def end_jobs(prefixes: Sequence[str]) -> None:
    """Cancel the jobs whose names begin so, and wait until they have left the queue."""
    started = time.monotonic()
    while prefixes and commands.cancel(prefixes):
        if (waited := time.monotonic() - started) > _END_SECONDS:
            return
        time.sleep(0.5 + waited / 10)


def clear_leftovers(parent: Path, superseded: Sequence[str]) -> None:
    """End the `superseded` jobs, and those whose launcher went down with its machine."""
    folders = []
    for orders in parent.glob(f"*/{ORDERS}"):
        with suppress(OSError):
            is_stale = time.time() - orders.stat().st_mtime > 2 * LEASE_SECONDS
            if is_stale or orders.parent.name.startswith(tuple(superseded)):
                folders.append(orders.parent)
    end_jobs([*superseded, *(folder.name for folder in folders)])
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _clean_up_after_parent(folder: Path) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.read(0, 1)
    try:
        for _ in range(5):
            with suppress(Killed):  # The controller does not answer.
                return end_jobs([folder.name])
    finally:
        # A job that could not be cancelled ends by itself once its folder has gone.
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_after_parent(Path(sys.argv[1]))
