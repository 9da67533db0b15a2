"""What the tests run in children."""

import atexit
import logging
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

from trainrelay.errors import DataError
from trainrelay.process import child, events

_seen = []


def surroundings():
    _seen.append(1)
    return os.environ.get("GREETING"), Path.cwd(), len(_seen), "torch" in sys.modules


def talk():
    print("100% of %s")
    print("old bar\rnew bar", file=sys.stderr)
    os.write(1, b"not text \xff\nno newline")
    logging.getLogger("trainrelay.job").warning("%d%% done", 5)
    events.emit(events.CheckpointSaved(3))
    warnings.warn("look here", stacklevel=1)


def flood():
    for _ in range(2000):
        print("x" * 100)
    return bytes(3 << 20)


class Private(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")


def raise_private(step=None):
    child.step = step
    raise Private("this", "that")


def raise_ours():
    raise DataError("the file is empty")


def die(number):
    os.kill(os.getpid(), number)


def leave(code, abruptly):
    (os._exit if abruptly else sys.exit)(code)


def kill_keeper(file):
    file.write_text(str(os.getpid()))
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(3600)


def start_helper(**options):
    return subprocess.Popen(["sleep", "3600"], **options).pid


def hang_beside_a_helper():
    start_helper()
    time.sleep(3600)


def start_daemon():
    return start_helper(start_new_session=True)


def leave_things_open(folder):
    atexit.register((folder / "handler ran").touch)
    log = (folder / "log").open("w")
    log.write("buffered")
    atexit.register(log.close)


def beat_for(seconds):
    for _ in range(int(seconds / 0.05)):
        child.heartbeat()
        time.sleep(0.05)
    return "done"


def sleep(file):
    file.write_text(str(os.getpid()))
    time.sleep(3600)


def string_hash():
    return hash("text"), os.environ["PYTHONHASHSEED"]


def has_imported(module):
    return module in sys.modules


def report_rank():
    events.emit(events.CheckpointSaved(child.rank.global_rank))
    return child.rank.global_rank, child.rank.world_size
