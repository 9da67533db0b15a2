"""Settings that make the tests quicker on a small Linux machine. Child processes inherit them."""

import gc
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

_MEMORY_DISK = Path("/dev/shm")
_NEEDED_BYTES = 8 << 30


def tune():
    gc.set_threshold(100_000)
    startup = str(Path(__file__).with_name("startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), startup]))
    if sys.platform != "linux":
        return
    # With more ranks than cores, gloo's thread preempts the one that holds its lock, and spins.
    with suppress(OSError):  # A sandbox such as gVisor has no other policy than the default.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Every job forks a process of 700 MB, which is quicker with fewer, larger pages.
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    # Every checkpoint is flushed to the disk, and no test cuts the power.
    if _MEMORY_DISK.is_dir() and shutil.disk_usage(_MEMORY_DISK).free > _NEEDED_BYTES:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(_MEMORY_DISK))
