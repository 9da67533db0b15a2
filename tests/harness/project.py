"""Runs a tiny recipe at three depths: the engine, the flow and the command line.

The engine takes a fraction of a second, a flow a few seconds, and a command more than ten.
All three train in real child processes.
"""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.runs.retries import RetryPolicy
from trainrelay.store.folder import FolderStore
from trainrelay.store.lookup import default_store, find_run
from trainrelay.training.launch import train_stage

# 7 steps an epoch, the last of them short, and 21 in all.
RECIPE = """\
name: tiny
model: {target: tiny:Net}
data:
  train: {target: tiny:Points, args: {noise: 0.1}}
  val: {target: tiny:Points, args: {count: 30, seed: 1}}
  batch_size: 8
train:
  epochs: 3
  optimizer: {target: torch.optim:AdamW, args: {lr: 0.02}}
checkpoint:
  every: {steps: 5}
"""


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def train_to_the_end(context):
    """The pipeline up to the checkpoints. A test may then export them itself."""
    with context.tracked():
        (_train_by_pipeline if find_spec("mlflow") else _train_stages)(context)
    return context


def _train_by_pipeline(context):
    from trainrelay.flows import pipeline
    from trainrelay.flows.task_set import PLAIN_TASKS

    tasks = PLAIN_TASKS._replace(try_export_settings=lambda _: None)
    pipeline.train(context, tasks, on_save=lambda _: None)


def _train_stages(context):
    """For a bare GPU machine. The pipeline imports the registry, and so MLflow."""
    for stage in context.loaded.stages:
        RetryPolicy.for_task((context, stage)).call(train_stage, context, stage, lambda _: None)


def state_of(run, which="latest"):
    from trainrelay.checkpoint.restore import read_state

    return read_state(run.files, read_history(run).choose(which))


def assert_same_state(one, other, which="latest"):
    """Two runs' checkpoints are equal bit for bit: weights, optimizer and all."""
    import torch

    from trainrelay import tree

    leaves = [dict(tree.leaves(state_of(run, which))) for run in (one, other)]
    assert leaves[0].keys() == leaves[1].keys()
    for path, value in leaves[0].items():
        twin = leaves[1][path]
        assert torch.equal(value, twin) if isinstance(value, torch.Tensor) else value == twin, path


class Project:
    def __init__(self, root, fixture):
        self.root, self.home, self.folder = root, root / "home", root / "project"
        self.fixture = fixture
        self.recipe = self.write("recipe.yaml", RECIPE)
        shutil.copy(Path(__file__).with_name("tiny.py"), self.folder)
        self.store = FolderStore(root / "store")
        self._processes = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def use_mlflow(self):
        """From now on, the embedded MLflow store in place of the folder store."""
        if not (self.home / "mlflow.db").exists():
            self.home.mkdir(exist_ok=True)
            shutil.copy(self.fixture("empty_database"), self.home)
        self.store = default_store()
        return self.store

    def open(self, *overrides, id="one"):
        return lifecycle.open_run(self.store, load(self.recipe, overrides), id)

    def train(self, *overrides, id="one"):
        return train_to_the_end(self.open(*overrides, id=id))

    def run(self, id="one"):
        return find_run(self.store, id)

    @property
    def flows(self):
        from trainrelay import flows

        self.fixture("prefect_url")
        self.use_mlflow()
        return flows

    def flow(self, *overrides, id="one"):
        return self.flows.run(self.recipe, overrides, id)

    def start(self, *arguments, env=None, **options):
        """The command line, against the shared Prefect server."""
        self.use_mlflow()
        env = os.environ | {"PREFECT_API_URL": self.fixture("prefect_url")} | (env or {})
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [Path(sys.executable).with_name("trainrelay"), *map(str, arguments)]
        env = {name: value for name, value in env.items() if value is not None}
        self._processes.append(psutil.Popen(command, env=env, **options))
        return self._processes[-1]

    def cli(self, *arguments, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=300)
        return Finished(process.returncode, out, err)

    def stop_processes(self):
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()
