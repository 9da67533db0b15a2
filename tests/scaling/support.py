"""What the tests of several processes share."""

import json

import pytest
import torch

from tests.harness.project import state_of
from tests.training.support import key
from trainrelay.errors import Interrupted

# No batch statistics, dropout or augmentation. Adam would blow up a gradient that is mere rounding.
SMOOTH = (
    "model.target=ranked:Blocks",
    "data.train.args.noise=0",
    "train.optimizer.args.eps=1e-3",
    "train.ema=true",
)
TRY_THE_LOSS = "train.local_loss=false"
ONE_STEP = "train.epochs=null", "train.steps=1"


def ranked(name, **args):
    return {"target": f"ranked:{name}", "args": args}


def only(rank, hook):
    return ranked("Only", rank=rank, hook=hook)


def notes(project, name):
    return list(map(json.loads, (project.folder / f"{name}.jsonl").read_text().splitlines()))


def in_legs(project, *overrides, stops, legs, hooks=()):
    """One run, which is stopped at each step of `stops` and goes on with the next of `legs`."""
    overrides = *overrides, key("train.hooks", [*hooks, ranked("Leave", steps=stops)])
    for leg in legs[:-1]:
        with pytest.raises(Interrupted):
            project.train(*overrides, *leg, id="legs")
    return project.train(*overrides, *legs[-1], id="legs").run


def assert_close(one, other, names=("model", "ema", "optimizer")):
    ours, theirs = state_of(one), state_of(other)
    for name in (name for name in names if name in theirs):
        pair = [
            each[name]["state"] if name == "optimizer" else each[name] for each in (ours, theirs)
        ]
        torch.testing.assert_close(*map(dict, pair), rtol=1e-4, atol=1e-5)
