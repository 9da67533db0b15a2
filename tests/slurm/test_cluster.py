"""Runs on a real cluster. A job takes seconds to import torch, so a run meets several faults."""

import json
import logging
import re
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.faults import scene
from tests.faults.scene import Flow, at, hooks, resumed_from
from tests.flows.site import Site
from trainrelay.check.launch import rehearse
from trainrelay.errors import UsageError
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.process.launchers.slurm import cleanup
from trainrelay.recipe.load import load
from trainrelay.runs.report import describe

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("slurm")]

SLURM = "train.engine=slurm", "train.device=cpu"
WHERE = {"target": "on_nodes:Where"}


@pytest.fixture(autouse=True)
def user_file(project):
    shutil.copy(Path(__file__).with_name("on_nodes.py"), project.folder)


def slurm(**settings):
    return *SLURM, f"train.slurm={json.dumps(settings)}"


def paused_job(project, cluster, flow):
    """The id of the job whose trainer has reached a hook that waits."""
    scene.wait_until(lambda: (project.folder / "paused").exists() or not flow.process.is_running())
    assert flow.process.is_running(), flow.log.read_text()
    scene.paused_trainer(project)
    (job,) = cluster.jobs()
    return job


def said_so(flow, pattern):
    scene.wait_until(
        lambda: re.search(pattern, flow.log.read_text()) or not flow.process.is_running()
    )
    assert flow.process.is_running(), flow.log.read_text()


def finished(flow):
    ended = flow.ended()
    assert ended.code == 0, ended.err
    return ended.err


def endings(run):
    attempts = [each["ended"] for each in describe(run)["attempts"]]
    return [each if each == "finished" else each["kind"] for each in attempts]


def test_a_rank_is_killed_and_the_retry_waits_for_a_drained_node(project, cluster, assert_unharmed):
    four = "train.processes=4", "train.local_loss=true"
    pause = {"target": "on_nodes:OnRank", "args": {"rank": 3, "hook": at(12, "pause", saved=10)}}
    flow = Flow(project, *four, *slurm(gpus_per_node=2), hooks(WHERE, pause))
    rank = scene.paused_trainer(project)
    cluster.set_node("two", "drain")
    rank.kill()
    said_so(flow, "(?s)trying again.*waits in the queue")
    assert cluster.jobs("%T") == ["PENDING"]
    cluster.set_node("two", "resume")
    said = finished(flow)
    assert "rank 3 of Slurm job" in said and "was killed by SIGKILL" in said
    for number, node in enumerate(["one", "one", "two", "two"]):
        assert f"attempt 2 has rank {number} on {node} with GPUs 0,1" in said
    assert resumed_from(project.run()) == [None, 10]
    assert_unharmed(project.run(), *four)


def test_scancel_and_a_lost_node_change_nothing(project, cluster, assert_unharmed):
    waits = at(8, "await_sigterm", saved=5), at(17, "pause", saved=15)
    flow = Flow(project, *SLURM, hooks(*waits))
    cluster.run("scancel", first := paused_job(project, cluster, flow))
    second = paused_job(project, cluster, flow)
    cluster.set_node(cluster.job(second, "%N"), "down")
    said = finished(flow)
    assert f"Slurm job {first} was cancelled" in said
    assert f"Slurm job {second} lost a node" in said
    assert endings(project.run()) == ["killed", "killed", "finished"]
    assert resumed_from(project.run())[:2] == [None, 8]
    assert_unharmed(project.run(), strays=True)


def test_a_time_limit_and_a_preemption_save_and_are_no_failures(project, cluster, assert_unharmed):
    waits = hooks(at(8, "await_sigterm"), at(17, "await_sigterm"))
    flow = Flow(project, *slurm(minutes=500, save_seconds=1800), "train.retries=0", waits)
    first = paused_job(project, cluster, flow)
    cluster.run("scontrol", "update", f"JobId={first}", "TimeLimit=30")
    second = paused_job(project, cluster, flow)
    cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    said = finished(flow)
    assert f"Slurm job {first} reached its time limit; the next attempt goes on" in said
    assert f"Slurm job {second} was preempted; the next attempt goes on" in said
    assert resumed_from(project.run()) == [None, 8, 17]
    assert endings(project.run()) == ["preempted", "preempted", "finished"]
    assert_unharmed(project.run())


def test_a_killed_flow_leaves_no_job_beside_its_successor(project, cluster, assert_unharmed):
    overrides = *SLURM, hooks(at(12, "await_sigterm", saved=10))
    first = Flow(project, *overrides)
    orphan = paused_job(project, cluster, first)
    # As when its machine goes down, the process that would cancel the job is lost too.
    (folder,) = project.home.glob("slurm/*")
    below, command = psutil.Process().children(recursive=True), [cleanup.__name__, str(folder)]
    (cleaner,) = [each for each in below if command_of(each)[-2:] == command]
    cleaner.kill()
    first.process.kill()
    first.ended()
    assert cluster.job(orphan, "%T") == "RUNNING"

    cluster.run("scontrol", "update", "PartitionName=main", "State=down")
    try:
        second = Flow(project, *overrides)
        said_so(second, "submitted Slurm job")
        assert cluster.job(orphan, "%T") == "CANCELLED" and not folder.exists()
        assert cluster.jobs("%T") == ["PENDING"]
        second.process.kill()
        cluster.wait_until(lambda: not (cluster.jobs() or list(project.home.glob("slurm/*"))))
    finally:
        cluster.run("scontrol", "update", "PartitionName=main", "State=up")
    # Another engine takes the run up.
    assert_unharmed(project.train(overrides[-1]).run, strays=True)


def command_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_a_queued_job_is_no_hang_keeps_its_options_as_text_and_ends_with_a_signal(
    project, cluster, monkeypatch
):
    monkeypatch.setenv("SBATCH_PARTITION", "urgent")
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "50M")
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    text = """it's "a" \\n #1 --hold; $(touch ran) `touch ran` é\\"""
    settings = {"partition": "main", "options": {"comment": text, "hold": True, "mem": "900M"}}
    folder = project.root / "it's $(touch ran) here"
    overrides = *slurm(**settings, folder=str(folder)), "train.hang_timeout=10", "name=a b'$(c)"
    flow = Flow(project, *overrides)
    monkeypatch.delenv("SQUEUE_PARTITION")
    said_so(flow, "waits in the queue: JobHeldUser")
    assert cluster.jobs("%P %m %k") == [f"main 900M {text}"], flow.log.read_text()
    (job,) = cluster.jobs()
    pending = "squeue", "--noheader", f"--jobs={job}", "--Format=PendingTime"
    cluster.wait_until(lambda: int(cluster.run(*pending)) > 13)
    flow.process.terminate()
    ended = flow.ended()
    assert ended.code == 128 + signal.SIGTERM and "no progress" not in ended.err
    cluster.wait_until(lambda: not (cluster.jobs() or list(folder.iterdir())))
    assert endings(project.run()) == ["interrupted"]


def test_exports_and_scoring_are_jobs_with_one_gpu_and_no_folder_holds_a_secret(
    project, cluster, monkeypatch
):
    monkeypatch.setenv("DATA_TOKEN", "k3Jx9Qm2Lp7Zr4Tn8Vw1")
    project.use_mlflow()
    guarded = {"target": "on_nodes:Guarded", "args": {"token": "${DATA_TOKEN}", "seed": 1}}
    folder = str(project.root / "it's $(touch ran) here")
    settings = slurm(gpus_per_node=2, gpu_type="a100", folder=folder)
    context = project.open(*settings, f"data.val={json.dumps(guarded)}", "promote={}")
    assert run_pipeline(context, PLAIN_TASKS).promoted
    assert set((project.folder / "jobs").read_text().splitlines()) == {
        "attempt-1 0,1 True []",
        "export 0 True []",
        "promote 0 True []",
    }
    assert not list(project.root.rglob("ran"))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"partition": "gpu"}, "sbatch refused the job: invalid partition specified: gpu"),
        ({"gpus_per_node": 8}, "sbatch refused the job: .*node configuration is not available"),
        ({"options": {"acount": "x"}}, "sbatch refused the job: unrecognized option '--acount=x'"),
        ({"minutes": 601}, r"would never start \(PartitionTimeLimit\)"),
        ({"folder": "100%j"}, "for a pattern; set train.slurm.folder"),
    ],
)
def test_a_refusal_names_its_cause_and_is_not_retried(project, cluster, settings, said):
    with pytest.raises(UsageError, match=said):
        project.train(*slurm(**settings))
    assert endings(project.run()) == ["usage"]


def test_a_store_that_other_nodes_cannot_share_is_refused(project, cluster, monkeypatch):
    project.use_mlflow()
    monkeypatch.setattr(socket, "gethostname", lambda: "a-login-node")
    with pytest.raises(UsageError, match=r"may run on .* SQLite file.*set MLFLOW_TRACKING_URI"):
        project.train(*SLURM)


def test_check_asks_sbatch_and_rehearses_here(project, cluster, caplog):
    caplog.set_level(logging.INFO, "trainrelay")
    with pytest.raises(UsageError, match="invalid partition"):
        rehearse(load(project.recipe, slurm(partition="gpu")))
    overrides = *slurm(gpus_per_node=1), "train.device=cuda", "export.formats=[]"
    assert rehearse(load(project.recipe, overrides)).resumes["train"].exact
    assert "sbatch would accept" in caplog.text and "submitted" not in caplog.text


def test_cancel_in_prefect_saves_and_ends_the_job(project, cluster, empty_database):
    (project.root / "site" / "home").mkdir(parents=True)
    shutil.copy(empty_database, project.root / "site" / "home")
    site = Site(project.root / "site")
    site.write("job.yaml", "extends: tiny.yaml\ntrain: {engine: slurm}\nexport: {formats: []}\n")
    try:
        site.serve("job.yaml")
        with site.holding():
            id = site.trigger("tiny")
            trainer = site.trainer()
            site.press(id, "Cancel")
            site.reaches(id, "CANCELLED")
            site.gone(trainer)
        cluster.wait_until(lambda: not cluster.jobs())
        site.eventually(lambda: "saved step" in str(site.of(id, "logs")))
        assert "trying again" not in site.log.read_text()
    finally:
        site.close()
