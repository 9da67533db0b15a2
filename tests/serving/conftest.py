import functools
import sys
from pathlib import Path

import psutil
import pytest

from tests.serving import versions
from trainrelay.store.mlflow.registered_model import RegisteredModel


@pytest.fixture
def model(project):
    return RegisteredModel(project.use_mlflow().connection, "churn")


@pytest.fixture
def add_version(model, tmp_path):
    return functools.partial(versions.add_version, model, tmp_path)


@pytest.fixture
def start():
    """Starts the command line, which needs no Prefect server for these commands."""
    started = []

    def start(*arguments, **options):
        command = [Path(sys.executable).with_name("trainrelay"), *map(str, arguments)]
        started.append(psutil.Popen(command, text=True, **options))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
        process.communicate()
