"""An error of the store names its root cause. The disk is a tmpfs in a private mount namespace."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow.exceptions import RestException

from trainrelay.errors import Outage
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.runs import MlflowStore
from trainrelay.store.status import RunOutcome


@pytest.fixture(scope="module")
def on_small_disk(tmp_path_factory, empty_database):
    home, disk = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("disk")
    trial = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", disk]
    if not shutil.which("unshare") or subprocess.run(trial).returncode:
        pytest.skip("this system does not let a private namespace mount a tmpfs")
    store = MlflowStore(Connection(f"sqlite:///{shutil.copy(empty_database, home)}", home))
    store.open("name", "id").files.put("file", b"kept")
    command = [
        "unshare",
        "-rm",
        sys.executable,
        "-m",
        "tests.store.mlflow.on_small_disk",
        home,
        disk,
    ]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[3])
    return disk, json.loads(printed)


@pytest.mark.xdist_group("small disk")
def test_full_disk_is_named_whatever_is_written(on_small_disk):
    messages = on_small_disk[1]["full"]
    assert len(messages) == 11
    for message in messages.values():
        assert "No space left on device" in message and "\n" not in message


@pytest.mark.xdist_group("small disk")
def test_backup_on_a_read_only_disk_is_read_where_it_is(on_small_disk):
    disk, seen = on_small_disk
    assert Path(seen["read"][0]).is_relative_to(disk / "c") and seen["read"][1] == "kept"
    assert seen["write"].endswith("attempt to write a readonly database")


@pytest.fixture
def connection(use):
    return use("shared sqlite").connection


def test_cause_that_a_server_quotes_is_found(connection):
    message = (
        "(raised as a result of Query-invoked autoflush; consider using a session.no_autoflush "
        "block if this flush is occurring prematurely)\n(psycopg2.errors.DiskFull) could not "
        "extend file\n[SQL: INSERT INTO tags]"
    )
    with pytest.raises(Outage, match=r": could not extend file$"), connection.to("write tags"):
        raise RestException({"error_code": "BAD_REQUEST", "message": message})


def test_error_that_was_being_handled_is_not_taken_for_the_cause(connection):
    try:
        Path("/no/such/file").read_bytes()
    except OSError:
        with pytest.raises(Outage, match=r": its own words$"), connection.to("write tags"):
            raise RuntimeError("its own words") from None


def test_status_gives_the_cause_of_an_exception_that_has_no_words():
    error = ValueError()
    error.__cause__ = KeyError("label")
    assert RunOutcome.of(error).error["message"] == "ValueError: KeyError: 'label'"
