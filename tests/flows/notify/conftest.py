import pytest

from benchmarks.nights.inbox import Inbox
from tests.harness.project import RECIPE


@pytest.fixture
def inbox(project, monkeypatch):
    """The project's recipe notifies it."""
    project.write("recipe.yaml", RECIPE + 'notify: {urls: ["${CHAT}"]}\n')
    with Inbox() as inbox:
        monkeypatch.setenv("CHAT", inbox.address)
        yield inbox
