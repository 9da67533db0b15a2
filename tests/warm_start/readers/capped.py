"""Starts from each file that it is given, under a cap on memory and time, and prints the errors."""

import json
import resource
import sys
import time

import h5py  # noqa: F401  (its libraries should not count against the cap)
import psutil

from tests.warm_start.steps import settings
from trainrelay.warm_start.readers import read
from trainrelay.warm_start.sources.file import fetch, pin

MEMORY, SECONDS = 300 << 20, 5

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY, -1))
    for file in sys.argv[1:]:
        # Processor time, which a busy machine does not stretch. Past it, the system kills us.
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SECONDS, -1))
        try:
            section = settings(file)
            outcome = f"read {len(read(fetch(section, pin(section)), section).tensors)}"
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        print(json.dumps([file, outcome[:2000]]), flush=True)
