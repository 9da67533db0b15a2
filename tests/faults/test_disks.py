"""The disk is a real tmpfs, in a mount namespace that only a process of the test's own is in."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.faults import scene
from tests.faults.scene import EVERY_FIFTH, Flow, at, hooks, resumed_from
from trainrelay.errors import Damaged, Killed, Outage
from trainrelay.runs import lifecycle
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.runs import MlflowStore

PAUSE = hooks(at(12, "pause", saved=10))


class Disk:
    def __init__(self, shell, point):
        self.shell, self.point = shell, point
        self.path = Path(f"/proc/{shell.pid}/root{point}")

    def mount(self, options):
        print(f"mount {options} {self.point}; echo $?", file=self.shell.stdin, flush=True)
        return self.shell.stdout.readline() == "0\n"

    def fill(self):
        with pytest.raises(OSError, match="No space left"):
            (self.path / "filler").write_bytes(bytes(8 << 20))

    def free(self):
        (self.path / "filler").unlink()

    def protect(self):
        assert self.mount("-o remount,bind,ro")

    def unprotect(self):
        assert self.mount("-o remount,bind,rw")


@pytest.fixture
def disk(project, tmp_path_factory):
    """It holds the artifacts of the project's embedded MLflow store."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system gives no private mount namespace")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["unshare", "-rm", "sh"], cwd="/", **pipes) as shell:
        made = Disk(shell, tmp_path_factory.mktemp("disk"))
        if not made.mount("-t tmpfs -o size=4m tmpfs"):
            pytest.skip("this system does not let a private namespace mount a tmpfs")
        project.use_mlflow()
        (project.home / "artifacts").symlink_to(made.path)
        yield made


@pytest.mark.parametrize(
    ("spoil", "mend", "cause"),
    [
        (Disk.fill, Disk.free, "No space left on device"),
        (Disk.protect, Disk.unprotect, "Read-only file system"),
    ],
    ids=["full", "read-only"],
)
def test_unwritable_disk_is_named_and_loses_nothing(
    project, disk, assert_unharmed, spoil, mend, cause
):
    overrides = EVERY_FIFTH, PAUSE, "checkpoint.outage=0.5"
    flow = Flow(project, *overrides)
    scene.paused_trainer(project)
    run = project.run()
    before = scene.stored_files(run)
    spoil(disk)
    scene.go_on(project)
    ended = flow.ended()
    assert (ended.code, ended.json["error"]["kind"]) == (1, "store")
    assert cause in ended.json["error"]["message"] and "since step 10 are at risk" in ended.err
    assert scene.status(run) == ("failed", "store")
    with pytest.raises(Outage, match=cause):
        project.train(*overrides)
    assert scene.stored_files(run) == before
    mend(disk)
    project.train(*overrides)
    assert resumed_from(run) == [None, 10]
    assert_unharmed(run, EVERY_FIFTH)


def test_training_goes_on_while_the_artifact_folder_is_away(project, assert_unharmed):
    flow = Flow(project, EVERY_FIFTH, hooks(at(7, "pause", saved=5), at(19, "pause")))
    scene.paused_trainer(project)
    folder = project.run().files.root
    away = folder.rename(project.root / "away")
    scene.go_on(project)
    scene.paused_trainer(project)
    assert flow.has_said("is it mounted?") and flow.has_said("Trying again for up to 600 s")
    assert flow.has_said("steps since step 5 are at risk")
    assert not folder.exists(), "nothing is written under the mount point"
    away.rename(folder)
    scene.go_on(project)
    assert flow.ended().code == 0 and flow.has_said("the store answers again")
    assert resumed_from(project.run()) == [None]
    assert_unharmed(project.run(), EVERY_FIFTH)


@pytest.mark.parametrize("empty", [False, True], ids=["absent", "empty"])
def test_resume_without_the_artifact_folder_does_not_start_afresh(project, assert_unharmed, empty):
    project.use_mlflow()
    overrides = hooks(at(12, saved=10)), "train.retries=0", "checkpoint.outage=0"
    with pytest.raises(Killed):
        project.train(*overrides)
    run = project.run()
    away = run.files.root.rename(project.root / "away")
    if empty:
        run.files.root.mkdir()
    with pytest.raises((Outage, Damaged), match=r"mounted\?"):
        project.train(*overrides)
    with pytest.raises((Outage, Damaged), match=r"mounted\?"):
        lifecycle.reopen(project.store, "one", [])
    away.replace(run.files.root)  # which fails if anything has been written there
    project.train(*overrides)
    assert resumed_from(run) == [None, 10]
    assert_unharmed(run)


def test_home_that_cannot_be_written_is_named(project, disk):

    disk.protect()
    project.store = MlflowStore(Connection(f"sqlite:///{disk.path}/mlflow.db", disk.path))
    with pytest.raises(Outage, match="Read-only file system"):
        project.train("checkpoint.outage=0")
