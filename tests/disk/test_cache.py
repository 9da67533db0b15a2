"""The cache stays within its limits, and keeps what a live process uses."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainrelay.disk import cache
from trainrelay.errors import UsageError

HOLDER = """
import sys
from trainrelay.disk import cache

(cache.use("weights", "live") / "file").write_bytes(bytes(1000))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def download(kind, name, size=1000):
    """In a thread, whose hold on the entry ends with it."""

    def work():
        (cache.use(kind, name) / "file").write_bytes(bytes(size))
        cache.trim()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()


def kept(kind):
    return {entry.name for entry in cache.folder(kind).iterdir()}


def test_nights_do_not_add_up():
    for night in range(6):
        download("artifacts", f"version {night}")
        download("exports", f"run {night}")
    assert (kept("exports"), kept("artifacts")) == ({"run 3", "run 4", "run 5"}, set())


def test_least_recently_used_weights_go_first(monkeypatch):
    monkeypatch.setenv("TRAINRELAY_CACHE_GB", "2.5e-6")
    for name in ("a", "b", "a", "c"):
        download("weights", name)
    assert kept("weights") == {"a", "c"}
    download("weights", "larger than the limit", 10_000)
    assert kept("weights") == {"larger than the limit"}


def test_entry_of_a_live_process_stays_until_that_is_killed(monkeypatch):
    monkeypatch.setenv("TRAINRELAY_CACHE_GB", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        holder.stdout.readline()
        download("weights", "newer")
        assert (cache.folder("weights") / "live" / "file").exists()
        holder.kill()
    cache.trim()
    assert kept("weights") == {"newer"}


def test_downloads_of_the_last_release_are_cleared():
    (file := cache.folder("artifacts") / "key" / "versions" / "model.onnx").parent.mkdir(
        parents=True
    )
    file.touch()
    cache.trim()
    assert kept("artifacts") == set()


@pytest.mark.parametrize("text", ["ten", "-1", "nan"])
def test_limit_that_is_no_size_is_named(monkeypatch, text):
    monkeypatch.setenv("TRAINRELAY_CACHE_GB", text)
    with pytest.raises(UsageError, match=f"TRAINRELAY_CACHE_GB .* not '{text}'"):
        cache.trim()
