import logging
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from tests.faults import scene
from tests.harness.project import Project, assert_same_state
from trainrelay.runs.report import describe


@pytest.fixture
def project(project, caplog):
    """With trouble.py beside the recipe. Every test ends by checking that no process is left."""
    shutil.copy(Path(__file__).with_name("trouble.py"), project.folder)
    caplog.set_level(logging.INFO, "trainrelay")
    yield project
    try:
        scene.wait_until(lambda: not scene.processes_of(project))
    finally:
        for process in scene.processes_of(project):
            with suppress(psutil.Error):
                print("left behind:", process, process.cmdline())
                process.kill()


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """Gives the run that the same recipe makes when nothing goes wrong."""

    @cache
    def run(*overrides):
        context = Project(tmp_path_factory.mktemp("uninterrupted"), None).train(*overrides)
        assert context.attempt == len(context.loaded.stages)
        return context.run

    return run


@pytest.fixture
def assert_unharmed(uninterrupted):
    """The run has finished as if nothing had happened, and its store holds nothing else."""

    def check(run, *overrides, strays=False):
        twin = uninterrupted(*overrides)
        for which in ("latest", "best"):
            assert_same_state(run, twin, which)
        ours, theirs = describe(run), describe(twin)
        assert (ours["status"], ours["error"]) == ("finished", None)
        assert ours["metrics"] == theirs["metrics"]
        assert scene.damage(run) == []
        assert strays or scene.strays(run) == set()

    return check
