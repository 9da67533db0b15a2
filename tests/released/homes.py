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
from functools import partial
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


_TABULAR = ["model.args={members: 2, width: 8}", "checkpoint.drop_optimizer=true"]
_NIGHTS = {"first": 1, "declined": 1, "champion": 8}
"""The epochs that each run of the pruned home trains for."""

NEW_ROWS = "age,plan\n5,a\n50,unseen\n,b\n"
PRUNED = HERE / "format-1-pruned.zip"
"""Versions with a processor, a kept version of a freed run, and a freed version."""

SHARED = HERE / "format-1-shared.zip"
"""Checkpoints that share their frozen shard, and an export that lies in its version's folder."""
_LARGE = """\
import tiny
import torch


class Net(tiny.Net):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.zeros(1 << 22, 4))

    def forward(self, x):
        return super().forward(x) + self.table(x.argmax(1)).sum(1, keepdim=True)
"""
"""Its table is large enough to be shared, and takes no room in an archive."""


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
    command = partial(_command, root, {"STOP_AT": "13"})
    for id, overrides in _RUNS.items():
        command("run", "recipe.yaml", *overrides, *common, "--id", id)
        command("weights", id, "-o", root / f"{id}.safetensors")
    _pack(archive, root, {id: _shown(command, id) for id in _RUNS})


def write_pruned(archive, root):
    (project := root / "project").mkdir()
    rows = [f"{n % 61},{'abc'[n % 3]},{'yes' if n % 61 < 20 else 'no'}" for n in range(183)]
    (project / "rows.csv").write_text("\n".join(["age,plan,left", *rows, ""]))
    command = partial(_command, root, {"DATA": "rows.csv", "TARGET": "left"})
    for id, epochs in _NIGHTS.items():
        command("run", "tabular", *_TABULAR, f"train.epochs={epochs}", "--id", id)
    command("prune", "--keep-runs", 1, "--keep-versions", 1)
    (project / "new.csv").write_text(NEW_ROWS)
    answers = {n: command("predict", f"tabular/{n}", "new.csv")["predictions"] for n in (1, 3)}
    _pack(archive, root, {"runs": {id: _shown(command, id) for id in _NIGHTS}, "answers": answers})


def write_shared(archive, root):
    (project := root / "project").mkdir()
    shutil.copy(tiny.__file__, project)
    (project / "large.py").write_text(_LARGE)
    (project / "recipe.yaml").write_text(f"{RECIPE}promote: {{}}\n")
    command = partial(_command, root, {"XDG_CACHE_HOME": str(root / "cache")})
    command("run", "recipe.yaml", "model.target=large:Net", "train.epochs=1", "--id", "large")
    _pack(archive, root, _shown(command, "large"))


def _command(root, variables, *arguments):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "PREFECT_"))}
    environment |= telemetry.OFF | {"TRAINRELAY_HOME": str(root / "home"), **variables}
    line = [sys.executable, "-m", "trainrelay", *map(str, arguments), "--json"]
    done = subprocess.run(line, cwd=root / "project", env=environment, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def _shown(command, id):
    shown = command("show", id)
    for export in shown["exports"]:
        del export["path"], export["uri"]
    del shown["stored_bytes"]  # the log's paths are replaced below
    return shown


def _pack(archive, root, shown):
    rows = json.dumps(_rows(root / "home" / "mlflow.db"), indent=1).replace(str(root), _ROOT)
    files = {
        "rows.json": rows.replace(f'\\"{socket.gethostname()}\\"', '\\"elsewhere\\"').encode(),
        "shown.json": json.dumps(shown, indent=1).encode(),
    }
    for file in sorted([*root.glob("*.safetensors"), *(root / "home/artifacts").rglob("*")]):
        if file.is_file():
            content = file.read_bytes()
            if file.parent.name == "logs":
                content = content.replace(os.fsencode(root), FORMER_ROOT.encode())
            files[str(file.relative_to(root))] = content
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
    for archive, write_home in ((PRUNED, write_pruned), (SHARED, write_shared)):
        if not archive.exists():
            with tempfile.TemporaryDirectory() as scratch:
                write_home(archive, Path(scratch))
