"""What is decided without a cluster: the recipe's rules, a job's request, and why it ended."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time

import pytest

from trainrelay.doctor.slurm import check_slurm
from trainrelay.errors import Interrupted, Killed, Preempted, RecipeError, UsageError
from trainrelay.process.job import Job
from trainrelay.process.launchers.slurm import cleanup, commands, ending, mailbox
from trainrelay.process.launchers.slurm.commands import JobState
from trainrelay.recipe.identity import identity
from trainrelay.recipe.load import load
from trainrelay.runs import slurm_jobs
from trainrelay.runs.retries import RetryPolicy

STOPPED, LOST = Interrupted(signal.SIGTERM), Killed("rank 1 was killed by SIGKILL")
DESIGN = {"partition": "gpu", "nodes": 2, "gpus_per_node": 8, "minutes": 240}


def slurm(**settings):
    return "train.engine=slurm", f"train.slurm={json.dumps(settings)}"


@pytest.fixture
def jobs(project, monkeypatch):
    """Opens a run whose quiet jobs give back what they ask for, after these errors."""
    monkeypatch.setattr(slurm_jobs.shutil, "which", lambda name: name)

    def opened(*overrides, errors=()):
        context, left = project.open(*overrides), list(errors)

        def run_quiet_job(job, what, resources=None):
            if left:
                raise left.pop()
            return resources

        context.run_quiet_job = run_quiet_job
        return context

    return opened


def test_training_gets_every_node_and_an_export_gets_one_gpu(jobs, project):
    options = {"account": "vision", "mem_per_gpu": 64, "exclusive": False, "nodelist": "a,b"}
    big = "train.processes=16", "data.batch_size=64", "data.workers=3"
    context = jobs(*slurm(**DESIGN, options=options), *big, errors=[Preempted("gone")] * 9)
    context.claim()
    first = slurm_jobs.training_resources(context, context.recipe).slurm
    context.claim()
    training = slurm_jobs.training_resources(context, context.recipe).slurm
    export = slurm_jobs.run_device_job(context, Job(len, ""), "the export").slurm
    shared = {"partition": "gpu", "time": 240, "account": "vision", "mem-per-gpu": "64"}
    assert training.options == shared | {"gpus-per-node": 8, "cpus-per-task": 32, "nodelist": "a,b"}
    assert export.options == shared | {"gpus-per-node": 1, "cpus-per-task": 4}
    assert (training.nodes, export.nodes, export.folder) == (2, 1, project.home / "slurm")
    assert (training.supersedes, export.supersedes) == ([first.name], ())


def test_without_sbatch_a_run_is_refused_and_an_old_version_is_scored_here(jobs, monkeypatch):
    context = jobs(*slurm())
    monkeypatch.setattr(slurm_jobs.shutil, "which", lambda name: None)
    with pytest.raises(UsageError, match=r"not on the PATH.*train\.engine=torchrun"):
        slurm_jobs.run_device_job(context, Job(len, ""), "the export")
    assert slurm_jobs.run_device_job(context, Job(len, ""), "the scoring", stored=True) is None


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"partition": "a\ntouch ran"}, "partition should be one line of text"),
        ({"options": {"comment": "a\rb"}}, "comment should be one line of text"),
        ({"options": {"comment": "${API_TOKEN}"}}, "comment holds a credential"),
        ({"options": {"comment": ["a"]}}, "should be text, a number, or true"),
        ({"options": {"--mem": "1G"}}, "without its dashes"),
        ({"options": {"mem=1 --wrap": "x"}}, "without its dashes"),
        ({"options": {"time": "1:00:00"}}, "use train.slurm.minutes"),
        ({"options": {"ntasks_per_node": 2}}, "ntasks-per-node, which is trainrelay's to decide"),
        ({"options": {"requeue": True}}, "requeue, which is trainrelay's to decide"),
        ({"minutes": 2, "save_seconds": 120}, "leaves no time to train"),
        ({"gpu_type": "a100"}, "needs gpus_per_node"),
        ({"nodes": 3}, "should be a multiple of the job's 3 nodes"),
        ({"nodes": 2, "gpus_per_node": 1}, "more than the 2 GPUs"),
        ({"node": 2}, "did you mean train.slurm.nodes"),
    ],
)
def test_a_mistake_is_named(project, monkeypatch, settings, said):
    monkeypatch.setenv("API_TOKEN", secret := "k3Jx9Qm2Lp7Zr4Tn8Vw1")
    with pytest.raises(RecipeError, match=said) as raised:
        load(project.recipe, [*slurm(**settings), "train.processes=4"])
    assert secret not in str(raised.value)


def test_a_resume_may_change_the_request_or_the_engine(project):
    legs = (), slurm(minutes=5), (*slurm(**DESIGN), "train.engine=torchrun")
    first, *others = (identity(load(project.recipe, leg)) for leg in legs)
    assert others == [first, first]


def test_a_recipe_that_only_exports_may_do_so_under_slurm(project):
    overrides = "train=null", "warm_start={from: weights.pt}", *slurm(gpus_per_node=1)
    assert not load(project.recipe, overrides).recipe.trains


@pytest.mark.parametrize(
    ("error", "state", "left", "has_saved", "kind", "said"),
    [
        (STOPPED, "COMPLETED", "1:55", True, Preempted, "reached its time limit"),
        (LOST, "TIMEOUT", "INVALID", True, Preempted, "reached its time limit"),
        (STOPPED, "COMPLETED", "1:55", False, Killed, "raise train.slurm.minutes"),
        (LOST, "TIMEOUT", "0:00", False, Killed, "raise train.slurm.minutes"),
        (LOST, "PREEMPTED", "1:00:00", False, Preempted, "was preempted"),
        (STOPPED, "CANCELLED", "1:55", True, Killed, "was cancelled"),
        (STOPPED, "COMPLETED", "1-00:00:05", True, Killed, "was stopped by SIGTERM"),
        (STOPPED, "COMPLETED", "UNLIMITED", True, Killed, "was stopped by SIGTERM"),
        (LOST, "COMPLETED", "1:55", True, Killed, "rank 1 was killed"),
    ],
)
def test_why_a_job_ended(error, state, left, has_saved, kind, said):
    explained = ending.explain(error, JobState("7", state, "None", left, "N/A"), 120, has_saved)
    assert type(explained) is kind and said in str(explained)


def test_only_a_time_limit_without_progress_uses_up_the_retries():
    timeout, policy = JobState("7", "TIMEOUT"), RetryPolicy(retries=1)
    saved = [True] * 20 + [False, False]
    again = [policy.wait_to_retry(ending.explain(LOST, timeout, 120, each)) for each in saved]
    assert again == [True] * 21 + [False]


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("Batch job submission failed: Unable to contact slurm controller", Killed),
        ("Batch job submission failed: Socket timed out on send/recv operation", Killed),
        ("QOSMaxSubmitJobPerUserLimit", Killed),
        ("Batch job submission failed: Invalid account or account/partition", UsageError),
    ],
)
def test_a_refusal_that_may_pass_is_retried(said, kind):
    error = commands.failure("sbatch", f"sbatch: error: {said}\n")
    assert type(error) is kind and f": {said}" in str(error)


def test_a_job_is_not_given_up_while_another_partition_may_take_it():
    waiting = JobState("7", "PENDING", "PartitionTimeLimit", partitions="short,long")
    ending.refuse_if_hopeless(waiting)
    with pytest.raises(UsageError, match="would never start"):
        ending.refuse_if_hopeless(waiting._replace(partitions="short"))


def test_a_command_that_cannot_be_started_is_a_failure_that_may_pass(tmp_path, monkeypatch):
    """Any other error would end the thread that watches the job, and the flow would wait on."""
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Killed, match="cannot start squeue"):
        commands.state_of("a-job")


def test_a_job_that_the_flow_runs_in_does_not_shape_the_next(monkeypatch):
    for name in ("SLURM_MEM_PER_NODE", "SRUN_CPUS_PER_TASK", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "1")
    kept = {name for name in commands.environment() if name.startswith(("SLURM", "SRUN", "SBATCH"))}
    assert kept == {"SLURM_CONF", "SBATCH_ACCOUNT"}


@pytest.mark.parametrize(
    ("uri", "is_shared"),
    [
        ("sqlite:////shared/mlflow.db", False),
        ("http://localhost:5000", False),
        ("postgresql://me@127.0.0.1/runs", False),
        ("http://[::1]:5000", False),
        ("http://login1:5000", True),
        ("databricks", True),
    ],
)
def test_which_stores_other_nodes_can_use(uri, is_shared):
    assert (slurm_jobs.why_unshared(uri) is None) == is_shared


def test_a_message_is_read_once_and_only_when_it_is_whole(tmp_path):
    file, key = tmp_path / "box", mailbox.new_key()
    writer, reader = mailbox.Mailbox(file, key), mailbox.Mailbox(file, key)
    writer.put("one", "two")
    first = file.stat().st_size
    writer.put("three")
    writer.put("four")
    whole = file.read_bytes()
    file.write_bytes(whole[: first + 9])
    assert reader.take() == ["one", "two"]
    file.write_bytes(whole[: first + 9] + bytes(8) + whole[first + 17 :])  # as NFS may show it
    assert reader.take() == []
    file.write_bytes(whole)
    assert (reader.take(), reader.take()) == (["three", "four"], [])


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_node_that_hears_nothing_from_its_flow_ends(tmp_path, has_begun):
    key, alone = mailbox.new_key(), {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_JOB_ID": "7"}
    (orders := mailbox.Mailbox(tmp_path / mailbox.ORDERS, key)).file.touch()
    if has_begun:
        job = pickle.dumps(Job(time.sleep, 3600))
        orders.put(mailbox.Start(job, "time", sys.path, 1, mailbox.Arrived("", 0)))
    program = (
        "import pathlib; from trainrelay.process.launchers.slurm import mailbox, node;"
        "mailbox.LEASE_SECONDS = 1; node.run_node(pathlib.Path(), 'time')"
    )
    environment = os.environ | alone | {mailbox.KEY: key}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    arrived, *reports = mailbox.Mailbox.of_node(tmp_path, 0, key).take()
    assert arrived.host == "127.0.0.1"
    assert has_begun or isinstance(reports[0][1].error, Interrupted)


def test_only_the_folders_of_superseded_and_abandoned_jobs_are_cleared(tmp_path, monkeypatch):
    cancelled = []
    monkeypatch.setattr(commands, "cancel", cancelled.extend)
    for name in ("a.attempt-1.r.x", "a.attempt-10.r.x", "a.export.r.x", "b.export.s.x"):
        (tmp_path / name).mkdir()
        (tmp_path / name / mailbox.ORDERS).touch()
    (tmp_path / "theirs").mkdir()
    for old in (tmp_path / "b.export.s.x" / mailbox.ORDERS, tmp_path / "theirs"):
        os.utime(old, (0, 0))
    cleanup.clear_leftovers(tmp_path, ["a.attempt-1.r."])
    assert set(cancelled) == {"a.attempt-1.r.", "a.attempt-1.r.x", "b.export.s.x"}
    left = {each.name for each in tmp_path.iterdir()}
    assert left == {"a.attempt-10.r.x", "a.export.r.x", "theirs"}


def test_the_doctor_speaks_of_slurm_only_where_it_is_and_finds_no_fault(monkeypatch):
    monkeypatch.setattr(slurm_jobs.shutil, "which", lambda name: None)
    assert check_slurm() == []
    monkeypatch.setattr(slurm_jobs.shutil, "which", lambda name: name)
    (finding,) = check_slurm()
    assert "MLFLOW_TRACKING_URI" in finding.text and finding.remedy is None
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://login1:5000")
    assert "MLFLOW_TRACKING_URI" not in check_slurm()[0].text
