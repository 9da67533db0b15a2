"""What the training tests share."""

import json
import math
import shutil
from collections import defaultdict
from pathlib import Path

import torch

from tests.harness.project import assert_same_state
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.history import read_history

# Nothing random is left, so a hand-written loop can follow.
PLAIN = (
    "model.target=user_code:Plain",
    "data.train.args.noise=0",
    "data.sampler={target: 'torch.utils.data:SequentialSampler', args: {data_source: $dataset}}",
)


def install_user_code(project):
    for name in ("user_code.py", "shipping_code.py"):
        shutil.copy(Path(__file__).with_name(name), project.folder)
    return project


def own(name, **args):
    return {"target": f"user_code:{name}", "args": args}


def shipping(name, **args):
    return {"target": f"shipping_code:{name}", "args": args}


def key(path, value):
    return f"{path}={json.dumps(value)}"


def scheduler(name, interval="step", **args):
    target = name if ":" in name else f"torch.optim.lr_scheduler:{name}"
    return key("train.scheduler", {"target": target, "args": args, "interval": interval})


def killed(project, *overrides, at, hooks=(), id="killed"):
    """A run whose attempts resume from the steps `at`, each after a SIGKILL."""
    hooks = key("train.hooks", [*hooks, own("Kill", steps=at)])
    run = project.train(
        *overrides, hooks, f"checkpoint.every.steps={math.gcd(*at) or 1}", id=id
    ).run
    assert resume_steps(run) == [0, *at]
    return run


def assert_exact(project, *overrides, at, hooks=(), then=()):
    """Kills change nothing, and neither do the overrides `then`. Returns the killed run."""
    straight = project.train(*overrides, key("train.hooks", hooks), id="straight").run
    run = killed(project, *overrides, *then, at=at, hooks=hooks)
    assert_same_state(straight, run)
    assert_same_state(straight, run, "best")
    assert json.dumps(curves(straight), sort_keys=True) == json.dumps(curves(run), sort_keys=True)
    return run


def resume_steps(run):
    points = records.resume_points(run.info().records).values()
    return [point.step if point else 0 for point in points]


def saved_steps(run):
    return [each.step for each in read_history(run).live]


def curves(run):
    """The steps and values of each curve in a folder store, in the order of their arrival.

    Those that measure the machine are left out, since no two runs have the same.
    """
    found = defaultdict(list)
    for line in (run.root / "metrics.jsonl").read_text().splitlines():
        point = json.loads(line)
        if not point["name"].startswith("system/"):
            found[point["name"]].append((point["step"], point["value"]))
    return dict(found)


def values(run, name):
    return [value for _, value in curves(run)[name]]


def steps(run, name):
    return [step for step, _ in curves(run)[name]]


def assert_equal_tensors(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)
