import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.faults.conftest import assert_unharmed  # noqa: F401
from tests.faults.conftest import project as troubled_project
from tests.faults.conftest import uninterrupted as uninterrupted_run  # noqa: F401
from tests.harness.project import RECIPE
from tests.training.support import install_user_code

project = troubled_project

# 14 steps. The trial of the loss costs each rank more than these, so only its own tests make it.
SHORT = {"epochs": 2, "local_loss": "true"}


@pytest.fixture(autouse=True)
def user_files(project):
    settings = "".join(f"  {name}: {value}\n" for name, value in SHORT.items())
    project.write("recipe.yaml", RECIPE.replace("  epochs: 3\n", settings))
    install_user_code(project)
    shutil.copy(Path(__file__).with_name("ranked.py"), project.folder)


@pytest.fixture
def uninterrupted(uninterrupted_run):  # noqa: F811
    return partial(uninterrupted_run, *(f"train.{name}={value}" for name, value in SHORT.items()))


@pytest.fixture(params=["ddp", "fsdp"])
def three(request):
    """Three, because a sum of two is the same in any order and hides faults of rounding."""
    return "train.processes=3", f"train.strategy={request.param}"
