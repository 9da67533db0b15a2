"""Fixtures for tests of `train.function`: a function given as text, and the documented ones."""

import textwrap
from functools import partial

import pytest

from tests.harness import pages
from tests.harness.project import state_of
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.cli.commands.init import init

RECIPE = """
name: tiny
model: {target: tiny:Net}
data:
  val: {target: tiny:Points}
train:
  function: {target: mine:train}
"""
LINEAR = RECIPE.replace("tiny:Net", '"torch.nn:Linear", args: {in_features: 6, out_features: 3}')
HEAD = """\
import copy, os, signal, time, torch

def set_to(model, quality):
    '''1 answers every row right, 0 about a third, and -1 none.'''
    model.weight.data, model.bias.data = quality * torch.eye(3, 6), torch.zeros(3)
    return model

def die(run):
    run._manager.wait()
    os.kill(os.getpid(), signal.SIGKILL)

def train(run):
"""
DYING = """
import os, signal, sys
import my_code

class Net(my_code.Net):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        if self.calls == 130 and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), getattr(signal, os.environ.get("SIGNAL", "SIGKILL")))
        return super().forward(x)
"""
CRASHING = ["model.target=dying:Net", "checkpoint.every.steps=20"]


@pytest.fixture
def train(project):
    """Trains with `body` as the function, and returns the run."""

    def train(body, *overrides, recipe=RECIPE):
        project.write("recipe.yaml", recipe)
        project.write("mine.py", HEAD + textwrap.indent(textwrap.dedent(body), "    "))
        return project.train(*overrides).run

    return train


@pytest.fixture
def train_linear(train):
    """The same with a model whose quality `set_to` can choose, and with one retry."""
    return partial(train, recipe=LINEAR + "  retries: 1\n")


def shipped(run):
    """The quality of the best checkpoint's weights, and whether it says that they are right."""
    best = read_history(run).choose("best")
    return state_of(run, "best")["model"]["weight"][0, 0].item(), best.metrics["accuracy"] == 1


@pytest.fixture
def examples(project):
    project.recipe.unlink()
    init(project.folder)
    for name, text in (pages.files("own-code.md") | {"dying.py": DYING}).items():
        project.write(name, text)
    return project


def function(kind):
    return [f"train.function.target={kind}:train", "train.function.args.steps=200"]


def survive_a_kill(examples, kind):
    """Takes the example `kind` through a kill, a resume, the export and the promotion."""
    examples.recipe = examples.folder / "plain.yaml"
    report = examples.flow(*CRASHING, *function(kind))
    assert [each["resumed_from"] for each in report["attempts"]] in ([None, 120], [None, 100])
    assert report["step"] == 201
    assert report["metrics"]["accuracy"] > 0.9
    assert [each["passed"] for each in report["exports"]] == [True]
    assert (report["version"], report["promoted"]) == (1, True)
    assert examples.run().logged()["loss"] == 200
