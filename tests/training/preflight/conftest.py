import shutil
from pathlib import Path

import pytest


@pytest.fixture
def project(project):
    for name in ("objectives", "splits"):
        shutil.copy(Path(__file__).with_name(f"my_{name}.py"), project.folder)
    return project
