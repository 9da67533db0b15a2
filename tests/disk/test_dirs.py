"""A new home is its owner's alone, whatever makes it."""

import os
import stat
import subprocess

import pytest

from trainrelay.disk import dirs
from trainrelay.errors import Outage
from trainrelay.flows.server import addresses, embedded_prefect, login
from trainrelay.store.lookup import default_store
from trainrelay.store.mlflow import client


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("TRAINRELAY_HOME")
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0)
    yield tmp_path / ".trainrelay"
    os.umask(umask)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def untracked():
    subprocess.run(["git", "init", "-q"], check=True)
    return subprocess.check_output(["git", "status", "--porcelain", "-uall"], text=True)


@pytest.mark.parametrize(
    "first", [login.read_token, embedded_prefect.prefect_home, addresses.lock_file]
)
@pytest.mark.parametrize("was_made_empty", [False, True])
def test_new_home_is_private_and_git_passes_over_it(home, first, was_made_empty):
    if was_made_empty:
        home.mkdir()
    first()
    (home / "file").touch()
    assert mode(home) == 0o700 and untracked() == ""


@pytest.mark.parametrize("by_uri", [False, True])
def test_home_that_the_store_makes_is_private(home, monkeypatch, empty_database, by_uri):
    tables = empty_database.read_bytes()
    monkeypatch.setattr(client, "_create_database", lambda file: file.write_bytes(tables))
    if by_uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///.trainrelay/mlflow.db")
    default_store().open("name", "id").files.put("file", b"")
    assert mode(home) == 0o700 and untracked() == ""


def test_folder_that_holds_something_keeps_its_mode_and_is_not_hidden_from_git(home):
    home.mkdir(0o775)
    (home / "notes").touch()
    dirs.make_home()
    assert mode(home) == 0o775 and untracked() == "?? .trainrelay/notes\n"


def test_home_that_cannot_be_made_is_named(home):
    home.touch()
    with pytest.raises(Outage, match=r"\.trainrelay: File exists; set TRAINRELAY_HOME"):
        dirs.make_home()
