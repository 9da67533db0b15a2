"""What the tests of the checks share."""

import shutil

import pytest

from tests.training.support import key
from trainrelay.errors import Interrupted, RecipeError


def mine(name, **args):
    return {"target": f"my_objectives:{name}", "args": args}


def stop_at(step):
    return key("train.hooks", [mine("Stop", step=step)])


def stopped(project, *overrides):
    with pytest.raises(Interrupted):
        project.train(*overrides)
    return project.run()


def refusal(project, *overrides):
    with pytest.raises(RecipeError) as caught:
        project.train(*overrides)
    return str(caught.value)


def forget_checks(run):
    """The run is then as a release without the checks would have left it."""
    (folder,) = run.root.rglob("preflight")
    shutil.rmtree(folder)
