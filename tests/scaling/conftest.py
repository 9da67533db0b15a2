import shutil
from pathlib import Path

import pytest

from tests.faults.conftest import assert_unharmed, uninterrupted  # noqa: F401
from tests.faults.conftest import project as troubled_project
from tests.training.support import install_user_code

project = troubled_project


@pytest.fixture(autouse=True)
def user_files(project):
    install_user_code(project)
    shutil.copy(Path(__file__).with_name("ranked.py"), project.folder)


@pytest.fixture(params=["ddp", "fsdp"])
def three(request):
    """Three, because a sum of two is the same in any order and hides faults of rounding."""
    return "train.processes=3", f"train.strategy={request.param}"
