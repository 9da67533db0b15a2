"""A scratch folder goes when its process does, however that ends, and no sooner."""

import subprocess
import sys
from pathlib import Path

import pytest

from trainrelay.disk.scratch import clear_abandoned, scratch_folder

HOLDER = """
import pathlib, sys
from trainrelay.disk.scratch import scratch_folder

with scratch_folder("export", pathlib.Path(sys.argv[1])) as folder:
    (folder / "model.onnx").touch()
    print(folder / "model.onnx", flush=True)
    sys.stdin.read()
"""


def test_folder_of_a_killed_process_is_cleared_and_that_of_a_live_one_is_not(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        model = Path(holder.stdout.readline().strip())
        clear_abandoned(tmp_path)
        assert model.exists()
        holder.kill()
    with scratch_folder("next", tmp_path):
        assert not model.exists()
    assert list(tmp_path.iterdir()) == []


def test_folder_is_private_and_goes_after_an_error(tmp_path):
    with pytest.raises(KeyError), scratch_folder("export", tmp_path) as folder:
        assert folder.parent.stat().st_mode & 0o077 == 0
        raise KeyError
    assert list(tmp_path.iterdir()) == []


def test_clearing_takes_nothing_else(tmp_path):
    (kept := tmp_path / "mine" / "file").parent.mkdir()
    kept.touch()
    (tmp_path / "trainrelay-scratch-link").symlink_to(kept.parent)
    clear_abandoned(tmp_path)
    assert list(kept.parent.iterdir()) == [kept]
