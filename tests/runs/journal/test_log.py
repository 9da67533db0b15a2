import logging
import shutil
import threading

import pytest

from tests.faults.scene import wait_until
from trainrelay.errors import Killed, Outage
from trainrelay.runs.journal import log as stored_log
from trainrelay.runs.journal.log import read_log, storing_log
from trainrelay.store.folder import FolderStore

log = logging.getLogger("trainrelay.test")


class Remote:
    """A run whose files are not known to be local, so that they are uploaded."""

    def __init__(self, run):
        self.files, self.inner, self.failures = self, run.files, 0
        self.list, self.get, self.delete = run.files.list, run.files.get, run.files.delete

    def put(self, path, content):
        if self.failures:
            self.failures -= 1
            raise Outage("it is down")
        self.inner.put(path, content)


@pytest.fixture(params=["local", "remote"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_log, "_UPLOAD_SECONDS", 0.001)
    found = FolderStore(tmp_path).open("name", "id")
    return found if request.param == "local" else Remote(found)


def lines(run):
    return [line.partition("Z ")[2] for line in read_log(run).splitlines()]


def test_each_process_adds_its_lines_and_its_end_without_secrets(run, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    # pytest's workers cannot report a captured log that holds half a character.
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    with pytest.raises(Killed), storing_log(run):
        log.debug("noise")
        log.warning("é \udcff hunter2-hunter2 at https://me:pw@host/")
        wait_until(lambda: lines(run))
        raise Killed("gone with hunter2-hunter2")
    log.info("between the two")
    with storing_log(run):
        log.info("again")
        elsewhere = threading.Thread(target=log.info, args=["of another run"])
        elsewhere.start()
        elsewhere.join()

    first = ["warning: é \\udcff *** at https://host/", "failed: gone with ***"]
    assert lines(run) == [*first, "again", "finished"]


def test_a_long_log_keeps_its_start_and_its_end(run, monkeypatch):
    monkeypatch.setattr(stored_log, "PART_BYTES", 100)
    monkeypatch.setattr(stored_log, "KEPT_PARTS", 3)
    with storing_log(run):
        for number in range(40):
            log.info("line %d", number)
            wait_until(lambda number=number: f"line {number}\n" in read_log(run))

    assert len(run.files.list("logs")) <= 4
    assert lines(run)[0] == "line 0" and lines(run)[-3:] == ["line 38", "line 39", "finished"]
    assert read_log(run).count("earlier lines were dropped") == 1


def test_lines_wait_for_a_store_that_is_out(run, tmp_path):
    with storing_log(run):
        if isinstance(run, Remote):
            run.failures = 3
            log.info("during")
            wait_until(lambda: not run.failures)
        else:
            shutil.move(run.root, tmp_path / "unmounted")
            log.info("during")
            assert not run.root.exists()
            shutil.move(tmp_path / "unmounted", run.root)

    assert lines(run) == ["during", "finished"]


def test_a_flood_of_lines_is_bounded_and_does_not_push_out_the_cause(run, monkeypatch):
    monkeypatch.setattr(stored_log, "PART_BYTES", 100)
    monkeypatch.setattr(stored_log, "KEPT_PARTS", 5)
    with pytest.raises(Killed), storing_log(run):
        with stored_log._current.get()._guard:  # Nothing is uploaded meanwhile.
            for number in range(100):
                log.info("line %d", number)
            monkeypatch.setattr(stored_log, "_UPLOAD_SECONDS", 60)
            log.info("the last words")
        raise Killed("gone")

    assert lines(run)[0] == "line 0" and lines(run)[-2:] == ["the last words", "failed: gone"]
    assert "lines were dropped" in read_log(run)
    assert max(len(run.files.get(path)) for path in run.files.list("logs")) < 200
