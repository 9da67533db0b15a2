"""A home as a release left it: the rows of its MLflow database, and its artifacts, in one archive.

`python -m tests.released.homes` writes the archives of the present format. One that exists is never
written again: users have such homes, and every later release must open them.
"""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

from tests.harness import tiny
from tests.harness.project import RECIPE
from trainrelay import telemetry
from trainrelay.checkpoint.format import manifest

HERE = Path(__file__).parent

_ROOT = "<root>"
FORMER_ROOT = "/on-another-machine"
"""Where an unpacked home's database says that it is."""
_MLFLOWS_OWN = ("alembic_version", "workspaces")
_STOP = """\
import os
import signal


class Stop:
    def after_step(self, training):
        if str(training.step) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
"""
_KINDS = {"": [], "-sharded": ["train.processes=3", "train.strategy=fsdp"]}
_RUNS = {
    "first": ["train.epochs=1"],
    "second": [],
    "unfinished": ["seed=1", "train={retries: 0, hooks: [{target: 'stop:Stop'}]}"],
}


def archives():
    return [HERE / f"format-{n + 1}{kind}.zip" for n in range(manifest.FORMAT) for kind in _KINDS]


def unpack(archive, root, empty_database):
    """Restores it to `root`/home, with no code. Returns what the release said of each run."""
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(root)
    shutil.copy(empty_database, root / "home")
    tables = json.loads((root / "rows.json").read_text().replace(_ROOT, FORMER_ROOT))
    with closing(sqlite3.connect(root / "home" / "mlflow.db")) as database, database:
        for table, rows in tables.items():
            for row in rows:
                columns, marks = ", ".join(f'"{name}"' for name in row), ", ".join("?" * len(row))
                statement = f"INSERT OR REPLACE INTO {table} ({columns}) VALUES ({marks})"
                database.execute(statement, list(row.values()))
    return json.loads((root / "shown.json").read_text())


def dump(home):
    """Everything in a home's MLflow database, as text."""
    return json.dumps(_rows(home / "mlflow.db"))


def write(archive, root, common):
    (project := root / "project").mkdir()
    shutil.copy(tiny.__file__, project)
    (project / "stop.py").write_text(_STOP)
    (project / "recipe.yaml").write_text(f"{RECIPE}promote: {{}}\n")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "PREFECT_"))}
    environment |= telemetry.OFF | {"TRAINRELAY_HOME": str(root / "home"), "STOP_AT": "13"}

    def command(*arguments):
        line = [sys.executable, "-m", "trainrelay", *map(str, arguments), "--json"]
        done = subprocess.run(line, cwd=project, env=environment, stdout=subprocess.PIPE)
        return json.loads(done.stdout)

    shown = {}
    for id, overrides in _RUNS.items():
        command("run", "recipe.yaml", *overrides, *common, "--id", id)
        command("weights", id, "-o", root / f"{id}.safetensors")
        shown[id] = command("show", id)
        for export in shown[id]["exports"]:
            del export["path"]

    rows = json.dumps(_rows(root / "home" / "mlflow.db"), indent=1).replace(str(root), _ROOT)
    files = {
        "rows.json": rows.replace(f'\\"{socket.gethostname()}\\"', '\\"elsewhere\\"').encode(),
        "shown.json": json.dumps(shown, indent=1).encode(),
    }
    for file in sorted([*root.glob("*.safetensors"), *(root / "home/artifacts").rglob("*")]):
        if file.is_file():
            files[str(file.relative_to(root))] = file.read_bytes()
    with zipfile.ZipFile(archive, "x", zipfile.ZIP_DEFLATED) as made:
        for name, content in files.items():
            assert not any(os.fsencode(path) in content for path in (root, sys.prefix)), name
            made.writestr(name, content)


def _rows(file):
    with closing(sqlite3.connect(file)) as database:
        database.row_factory = sqlite3.Row
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {
            name: rows
            for (name,) in names
            if name not in _MLFLOWS_OWN
            and (rows := [dict(row) for row in database.execute(f"SELECT * FROM {name}")])
        }


if __name__ == "__main__":
    for kind, common in _KINDS.items():
        if not (archive := HERE / f"format-{manifest.FORMAT}{kind}.zip").exists():
            with tempfile.TemporaryDirectory() as scratch:
                write(archive, Path(scratch), common)
