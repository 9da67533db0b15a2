"""Uses copies of a home on a tmpfs that is full, and then read-only, and prints what happens."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from trainrelay.disk import dirs
from trainrelay.errors import Outage
from trainrelay.store.base import Point
from trainrelay.store.lookup import default_store, find_run

WRITES = {
    "tags": lambda store, run: run.set_tags({"note": "text"}),
    "record": lambda store, run: run.record("key", "value"),
    "parameters": lambda store, run: run.set_parameters({"key": "value"}),
    "metrics": lambda store, run: run.log([Point("loss", 1.0, 1, 1.0)]),
    "status": lambda store, run: run.set_status("finished"),
    "file": lambda store, run: run.files.put("other", b"text"),
    "run": lambda store, run: store.open("name", "another"),
    "experiment": lambda store, run: store.open("another", "id"),
}


def opened(home):
    os.environ["TRAINRELAY_HOME"] = str(home)
    return (store := default_store()), find_run(store, "id")


def ask_server(home):
    with dirs.full_disk_named(home):
        raise RuntimeError("500 Internal Server Error")


def failure(action, *arguments):
    try:
        action(*arguments)
    except Outage as error:
        return str(error)
    return "no error"


if __name__ == "__main__":
    original, disk = map(Path, sys.argv[1:])
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
    used, unused, backup = (shutil.copytree(original, disk / name) for name in "abc")
    store, run = opened(used)
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(8 << 20))
    full = {name: failure(write, store, run) for name, write in WRITES.items()}
    full["server"] = failure(ask_server, used)
    full["relocation"] = failure(opened, unused)
    os.environ["TRAINRELAY_HOME"] = str(disk / "new")
    full["new home"] = failure(default_store().open, "name", "id")

    subprocess.run(["mount", "-o", "bind,ro", backup, backup], check=True)
    store, run = opened(backup)
    read = [str(run.files.root), run.files.get("file").decode()]
    print(json.dumps({"full": full, "read": read, "write": failure(WRITES["tags"], store, run)}))
