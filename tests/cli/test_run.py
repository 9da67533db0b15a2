"""The commands that run a flow, as real processes. Each takes seconds, so a test asks a lot."""

import os
import pty
import re
import sqlite3
import subprocess
from contextlib import closing, suppress

import mlflow
import onnxruntime
import pytest
import safetensors.torch
import torch

from tests.harness import tiny
from tests.harness.commands import with_fork_server
from tests.harness.project import assert_same_state

KILL = "train.hooks=[{target: trainrelay.model_zoo.faults:KillOnce, args: {step: 12}}]"


def warm(project, *arguments):
    return project.cli(*arguments, **with_fork_server({}))


def commit_to_git(folder):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)

    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    return git("rev-parse", "HEAD").strip()


def test_a_users_recipe_goes_from_a_crash_to_the_champion_on_the_embedded_stores(project):
    commit = commit_to_git(project.folder)
    overrides = [KILL, "export.formats=[onnx, torchscript]", "promote={}"]
    arguments = ["run", project.recipe, *overrides, "--id", "é 'one'", "--json"]
    done = project.cli(*arguments, **with_fork_server({"env": {"PREFECT_API_URL": None}}))
    assert done.code == 0, done.err
    report = done.json
    assert (report["status"], report["step"], report["error"]) == ("finished", 21, None)
    assert [each["attempt"] for each in report["attempts"]] == [1, 2]
    assert report["attempts"][1]["resumed_from"] in (5, 7, 10)
    assert [(each["format"], each["passed"]) for each in report["exports"]] == [
        ("onnx", True),
        ("torchscript", True),
    ]
    assert (report["version"], report["promoted"]) == (1, True)
    assert_same_state(project.run("é 'one'"), project.train(id="whole").run)

    # A log has plain lines, all of them trainrelay's, and the crash is the only warning.
    lines = done.err.splitlines()
    assert all(re.match(r"\d\d:\d\d:\d\d [a-z]", line) for line in lines), done.err
    assert [line[9:] for line in lines if "warn" in line.lower()] == [
        "warning: the training process was killed by SIGKILL (out of memory?); trying again"
    ]

    client = mlflow.MlflowClient(f"sqlite:///{project.home}/mlflow.db")
    stored = client.get_run(report["run_id"])
    assert stored.info.status == "FINISHED"
    assert stored.data.params["train.optimizer.args.lr"] == "0.02"
    assert stored.data.tags["mlflow.source.git.commit"] == commit
    assert torch.__version__.startswith(stored.data.tags["version.torch"])
    assert {"train/loss", "train/lr", "val/accuracy", "val/loss"} <= stored.data.metrics.keys()
    curve = client.get_metric_history(report["run_id"], "val/accuracy")
    assert sorted(point.step for point in curve) == [7, 14, 21]
    assert "recipe.yaml" in [file.path for file in client.list_artifacts(report["run_id"])]

    with closing(sqlite3.connect(project.home / "prefect/prefect.db")) as database:
        tasks = dict(database.execute("select name, state_type from task_run"))
    assert set(tasks.values()) == {"COMPLETED"}
    assert {"train", "register", "promote"} < tasks.keys()

    file = project.root / "out/weights.safetensors"
    assert project.cli("weights", "é 'one'", "-o", file).code == 0
    model, points = tiny.Net().eval(), tiny.Points(seed=5).points
    model.load_state_dict(safetensors.torch.load_file(file))
    session = onnxruntime.InferenceSession(
        report["exports"][0]["path"], providers=["CPUExecutionProvider"]
    )
    served = session.run(None, {session.get_inputs()[0].name: points.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(served), model(points))


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_a_summary(project):
    project.write(
        "slow.py", "import time\nclass Slow:\n  def after_step(self, _): time.sleep(0.15)"
    )
    ours, theirs = pty.openpty()
    process = project.start(
        *("run", project.recipe, "train.hooks=[{target: slow:Slow}]", "promote={}"),
        **with_fork_server({"env": {"TERM": "xterm", "COLUMNS": "120"}}),
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how a terminal says that its last user has gone
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", shown.decode())
    assert process.wait() == 0, text
    assert re.search(r"━.* step \d+/21  loss [\d.]+  [\d.]+ steps/s  \d:\d\d:\d\d left", text)
    assert "tiny: finished at step 21" in text
    assert "mlflow.pyfunc.load_model('models:/tiny@champion')" in text
    assert not re.search("Traceback|[Ww]arning", text)


@pytest.mark.slow
def test_a_refused_export_exits_3_and_resume_finishes_once_it_is_mended(project):
    code = """
        import tiny, torch
        class Net(tiny.Net):
            def forward(self, x):
                return super().forward(x) + torch.rand(3) * {}
    """
    project.write("noisy.py", code.format(1))
    refused = warm(project, "run", project.recipe, "model.target=noisy:Net", "promote={}", "--json")
    assert refused.code == 3, refused.err
    report = refused.json
    assert (report["status"], report["error"]["kind"]) == ("refused", "refused")
    assert (report["step"], report["version"], report["exports"][0]["path"]) == (21, None, None)
    assert f"trainrelay resume {report['run_id']}" in refused.err

    project.write("noisy.py", code.format(0).replace(" + torch.rand(3) * 0", ""))
    mended = warm(project, "resume", "--json")
    assert mended.code == 0, mended.err
    assert mended.json["run_id"] == report["run_id"]
    assert (mended.json["version"], len(mended.json["attempts"])) == (1, 1)


def test_a_target_that_does_not_import_leaves_no_run(project):
    done = warm(project, "run", project.recipe, "model.target=tiny:Nett", "--json")
    assert (done.code, done.json["error"]["kind"], done.json["run_id"]) == (2, "recipe", None)
    assert "tiny has no Nett; did you mean Net?" in done.json["error"]["message"]
    assert project.store.search() == []
