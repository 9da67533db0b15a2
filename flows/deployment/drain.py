"""Lets a pool's run save before its container is stopped, however long that takes.

On SIGTERM, Prefect gives the flow 30 s and then kills it. Kubernetes sends that signal only after
the pod's preStop hook has returned, so the hook stops the flow itself, and waits.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from trainrelay.disk.scratch import scratch_folder, scratch_folders

_PURPOSE = "pool-run"


@contextmanager
def drainable() -> Iterator[None]:
    """Within it, `drain` finds this process."""
    with scratch_folder(_PURPOSE) as folder, (folder / f"{os.getpid()}.pid").open("w"):
        yield


def drain() -> int:
    """Stop this machine's pool runs. Returns how many there were, once all have ended."""
    flows = []
    for file in [file for folder in scratch_folders(_PURPOSE) for file in folder.glob("*.pid")]:
        with suppress(psutil.Error, FileNotFoundError, FileExistsError):
            flow = psutil.Process(int(file.stem))
            # A container that shares the temporary folder has other processes under these ids.
            if str(file.resolve()) not in (each.path for each in flow.open_files()):
                continue
            flows.append(flow)
            # A second signal would stop it unsaved, and a hook may be called twice.
            file.with_suffix(".asked").touch(exist_ok=False)
            flow.terminate()
    psutil.wait_procs(flows)
    return len(flows)
