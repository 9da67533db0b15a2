"""`trainrelay deploy`: a Prefect server, an MLflow server with basic auth, and process workers."""

import asyncio
import os
import shlex
import shutil
import subprocess
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from prefect.client.orchestration import PrefectClient, SyncPrefectClient
from prefect.events.clients import PrefectEventSubscriber
from prefect.events.filters import EventFilter
from prefect.settings import PREFECT_API_URL, temporary_settings

from benchmarks.nights.inbox import Inbox
from tests.flows.site import kill_tree
from tests.harness.project import assert_same_state
from tests.harness.servers import mlflow_server, prefect_server
from trainrelay import telemetry
from trainrelay.flows.deployment import automations, job_environment, scheduled_runs
from trainrelay.runs.report import describe
from trainrelay.store.mlflow.client import Connection

pytestmark = [pytest.mark.unattended, pytest.mark.timeout(900), pytest.mark.xdist_group("pool")]

PASSWORD, TOKEN = "correct-horse-battery", "token-of-the-data-lake"
SET_HERE = "MLFLOW_TRACKING_URI", "HF_TOKEN", "HF_ENDPOINT"
RECIPE = """\
extends: tiny.yaml
name: pooled
train:
  hooks:
    - {target: held:Hold, args: {step: 55}}
    - {target: loud:Loud, args: {token: "${LAKE_TOKEN}"}}
promote: {}
"""
LOUD = """\
class Loud:
    def __init__(self, token):
        self.token = token

    def on_start(self, training):
        print("connecting with", self.token, flush=True)
"""


@pytest.fixture(scope="module", autouse=True)
def deployed(site):
    with pytest.MonkeyPatch.context() as patch, ExitStack() as servers:
        patch.setenv("PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL", "0.5")
        site.prefect = servers.enter_context(prefect_server(site.root / "prefect"))
        site.environment["PREFECT_API_URL"] = f"{site.prefect}/api"
        creating = site.start("prefect", "work-pool", "create", "gpu", "--type", "process")
        site.mlflow = servers.enter_context(mlflow_server(site.root / "mlflow", password=PASSWORD))
        uri = site.mlflow.replace("://", f"://admin:{PASSWORD}@")
        settings = {"MLFLOW_TRACKING_URI": uri, "LAKE_TOKEN": TOKEN}
        for name, value in settings.items():
            patch.setenv(name, value)
        site.connection = Connection.from_environment()
        site.environment |= settings
        site.write("pooled.yaml", RECIPE)
        site.write("asking.yaml", "extends: tiny.yaml\nname: asking\npromote: {approval: true}\n")
        site.write("loud.py", LOUD)
        assert creating.wait() == 0
        printed = site.command("deploy", "pooled.yaml", "asking.yaml", "--pool", "gpu")
        assert (printed["error"], printed["queue"]) == (None, "trainrelay")
        # No worker has the recipe's folder.
        site.folder = site.folder.rename(site.root / "moved")
        yield
        site.close()


def worker(site, name):
    """On a machine of its own: another directory, and an empty cache."""
    (folder := site.root / name).mkdir()
    env = {"XDG_CACHE_HOME": str(folder / "cache"), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    return site.start("prefect", "worker", "start", "--pool", "gpu", cwd=folder, env=env)


def test_run_outlives_its_machine_and_its_process_and_leaks_no_secret(site):
    site.set_wait("resume crashed runs", 10)
    first = worker(site, "first")
    with site.holding():
        id = site.trigger("pooled")
        trainer = site.trainer()
        kill_tree(first)
        site.gone(trainer)
        shutil.rmtree(site.root / "first")
        second = worker(site, "second")
        site.fall_silent(id)
        trainer = site.trainer(other_than=trainer)
        site.flow_of(trainer).kill()
        site.gone(trainer)
    site.reaches(id, "COMPLETED")
    kill_tree(second)

    run = site.run(id)
    report = describe(run)
    assert site.states(id).count("Recovering") >= 2  # a worker may report a crash twice
    assert [each["resumed_from"] for each in report["attempts"]] == [None, 50, 50]
    assert (report["promoted"], site.status_in_mlflow(id)) == (True, "FINISHED")
    assert_same_state(run, site.uninterrupted("pooled.yaml"))

    shown = [site.of(id, what) for what in ("logs", "task_runs", "artifacts")]
    shown += [site.flow_runs("pooled"), site.api("POST", "/deployments/filter", {})]
    assert "connecting with ***" in str(shown)
    stored = [
        file.read_bytes()
        for file in (site.root / "mlflow").rglob("*")
        if file.is_file() and (file.name.startswith("mlflow.db") or "artifacts" in file.parts)
    ]
    assert any(b"${LAKE_TOKEN}" in content for content in stored)
    for secret in (PASSWORD, TOKEN):
        assert secret not in str(shown) + site.log.read_text()
        assert not any(os.fsencode(secret) in content for content in stored)


def test_cancel_and_pause_save_and_an_approval_waits_until_it_is_cancelled(site):
    third = worker(site, "third")
    with site.holding():
        id = site.trigger("asking")
        trainer = site.trainer()
        flow = site.flow_of(trainer)
        site.press(id, "Cancel")
        site.reaches(id, "CANCELLED")
        site.gone(trainer, flow)
        site.eventually(lambda: site.status_in_mlflow(id) == "KILLED", 60)
        site.stopped_cleanly(id)
        cancelled_at = describe(site.run(id))["step"]

        site.press(id, "Retry")
        trainer = site.trainer(other_than=trainer)
        flow = site.flow_of(trainer)
        site.press(id, "Pause")
        site.gone(trainer, flow)
    paused_at = describe(site.run(id))["step"]
    assert (site.state(id)["name"], site.status_in_mlflow(id)) == ("Suspended", "KILLED")
    assert site.state(id)["state_details"]["pause_timeout"] is None
    site.stopped_cleanly(id)

    site.api("POST", f"/flow_runs/{id}/resume")
    site.question(id)
    report = describe(site.run(id))
    assert 55 <= cancelled_at < paused_at < report["step"] == 280
    assert [each["resumed_from"] for each in report["attempts"]] == [None, cancelled_at, paused_at]
    site.fall_silent(id)
    assert site.states(id)[-2:] == ["Running", "Suspended"]

    site.press(id, "Cancel")
    site.eventually(lambda: "approval was cancelled" in describe(site.run(id))["reason"])
    (reconciling,) = site.flow_runs("asking", "reconcile")
    site.reaches(reconciling["id"], "COMPLETED")
    kill_tree(third)
    assert site.states(id)[-2:] == ["Suspended", "Cancelled"]
    assert "waits for approval" not in str(site.version_tags("asking", 1))


def test_a_new_attempt_is_not_told_of_an_earlier_cancel(site):
    """Its worker would obey. By default, Prefect's server repeats the last minute's events."""
    flow = site.api("POST", "/flows/", {"name": "cancelled"})["id"]
    body = {"flow_id": flow, "state": {"type": "RUNNING"}}
    earlier, later = (site.api("POST", "/flow_runs/", body)["id"] for _ in range(2))
    site.press(earlier, "Cancel")
    site.eventually(lambda: site.events(earlier, "flow-run.Cancelling"))

    async def first_heard():
        wanted = EventFilter.model_validate({"event": {"name": ["prefect.flow-run.Cancelling"]}})
        async with PrefectEventSubscriber(f"{site.prefect}/api", wanted) as events:
            hearing = asyncio.ensure_future(anext(events))
            while not (await asyncio.wait([hearing], timeout=0.5))[0]:
                site.api(
                    "POST",
                    f"/flow_runs/{later}/set_state",
                    {"state": body["state"], "force": True},
                )
                site.press(later, "Cancel")
            return hearing.result().resource.id

    assert asyncio.run(first_heard()) == f"prefect.flow-run.{later}"


def container_pool(site, kind, name, configured="{{ env }}", **env):
    """Prefect's worker class, and a pool with its template.

    `env` changes that job variable, and `configured` is the job's own `env`.
    """
    from prefect_docker.worker import DockerWorker
    from prefect_kubernetes.worker import KubernetesWorker

    worker = {"docker": DockerWorker, "kubernetes": KubernetesWorker}[kind]
    template = worker.get_default_base_job_template()
    template["variables"]["properties"]["env"] |= env
    template["job_configuration"]["env"] = configured
    site.api("POST", "/work_pools/", {"name": name, "type": kind, "base_job_template": template})
    return worker


def job_of(site, worker, pool, id):
    """The command and the variables of the container that a worker in this process would start."""

    async def build():
        async with PrefectClient(f"{site.prefect}/api") as client:
            return await worker.job_configuration.resolve_for_flow_run(
                await client.read_flow_run(id),
                client=client,
                work_pool=await client.read_work_pool(pool),
                worker_name="test",
            )

    with temporary_settings({PREFECT_API_URL: f"{site.prefect}/api"}):
        job = asyncio.run(build())
    if worker.type == "docker":
        return shlex.split(job.command), job.env
    (container,) = job.job_manifest["spec"]["template"]["spec"]["containers"]
    return container["args"], {each["name"]: each.get("value") for each in container["env"]}


def test_a_pod_gets_the_workers_variables_and_saves_when_it_is_drained(site, monkeypatch):
    site.write("pod.yaml", "extends: pooled.yaml\nname: pod\nseed: ${SEED}\n")
    monkeypatch.setitem(site.environment, "SEED", "7")
    worker = container_pool(site, "kubernetes", "cluster")
    assert site.command("deploy", "pod.yaml", "--pool", "cluster")["error"] is None
    id = site.trigger("pod")
    monkeypatch.setenv("UNRELATED_SECRET", "for-the-worker-alone")
    command, variables = job_of(site, worker, "cluster", id)
    assert "for-the-worker-alone" not in str(variables)
    stored = str(
        [site.api("POST", f"/{each}/filter", {}) for each in ("deployments", "work_pools")]
    )
    assert PASSWORD not in stored and TOKEN not in stored

    # The worker has no SEED, which must not hide the one from the image or a cluster's secret.
    (pod := site.root / "pod").mkdir()
    image = {name: site.environment[name] for name in ("PATH", "HOLD")} | telemetry.OFF
    image |= {"HOME": str(pod), "TMPDIR": str(pod), "SEED": "7"}
    image |= {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    monkeypatch.setattr(site, "environment", image | variables)
    with site.holding():
        container = site.start(*command, cwd=pod)
        trainer = site.trainer()
        drained = subprocess.run(["trainrelay", "drain"], env=image, capture_output=True, text=True)
    assert (drained.stdout, trainer.is_running()) == ("One run has stopped.\n", False)
    report = describe(site.run(id))
    assert report["step"] >= 55 and "connecting with ***" in site.log.read_text()
    container.terminate()  # as Kubernetes does, once the hook has returned
    container.wait()
    site.reaches(id, "CRASHED", "SCHEDULED")


def test_a_container_gets_the_workers_variables_beside_the_pools_and_the_users(site, monkeypatch):
    site.write("boxed.yaml", "extends: pooled.yaml\nname: boxed\nnotify: {urls: '${CHAT}'}\n")
    worker = container_pool(site, "docker", "boxes", default={"REGION": "north"})
    printed = site.command("deploy", "boxed.yaml", "--pool", "boxes", "--job", 'env={"A": "b"}')
    assert printed["error"] is None
    monkeypatch.setenv("CHAT", "json://only-on-the-worker")
    variables = job_of(site, worker, "boxes", site.trigger("boxed"))[1]

    monkeypatch.setattr(os, "environ", variables | {"LAKE_TOKEN": "the job's own"})
    job_environment.adopt()
    arrived = os.environ
    monkeypatch.undo()
    assert {name: value for name, value in arrived.items() if "PREFECT" not in name} == {
        "A": "b",
        "REGION": "north",
        "CHAT": "json://only-on-the-worker",
        "LAKE_TOKEN": "the job's own",
        **{name: os.environ[name] for name in SET_HERE if os.environ.get(name)},
    }


@pytest.mark.parametrize("pool", ["in-default", "in-configuration"])
def test_a_pool_whose_variables_are_a_list_is_left_as_it_is(site, pool):
    secret = {"name": "LAKE_TOKEN", "valueFrom": {"secretKeyRef": {"name": "lake", "key": "token"}}}
    site.write("listed.yaml", "extends: pooled.yaml\nname: listed\n")
    if pool == "in-default":
        worker = container_pool(site, "kubernetes", pool, type="array", default=[secret])
    else:
        worker = container_pool(site, "kubernetes", pool, configured=[secret])
    assert site.command("deploy", "listed.yaml", "--pool", pool)["error"] is None
    variables = job_of(site, worker, pool, site.trigger("listed"))[1]
    assert [name for name in variables if "PREFECT" not in name] == ["LAKE_TOKEN"]
    assert f"the pool {pool} has no job variable env that is a map" in " ".join(
        site.log.read_text().split()
    )


def test_run_that_an_automation_ends_is_announced_by_a_worker(site):
    site.write("told.yaml", "extends: tiny.yaml\nname: told\nnotify: {urls: '${CHAT}'}\n")
    assert site.command("deploy", "told.yaml", "--pool", "gpu")["error"] is None
    id, loop = site.trigger("told"), site.automation("end crash loops")
    edited = {key: loop[key] for key in ("name", "description", "trigger", "actions")}
    site.api(
        "PUT",
        f"/automations/{loop['id']}",
        edited | {"trigger": loop["trigger"] | {"threshold": 1}},
    )
    recovering = {"type": "SCHEDULED", "name": "Recovering"}
    for state in ({"type": "CRASHED"}, recovering):
        site.api("POST", f"/flow_runs/{id}/set_state", {"state": state, "force": True})
    site.reaches(id, "FAILED")
    site.api("PUT", f"/automations/{loop['id']}", edited)
    with Inbox() as inbox:
        site.environment["CHAT"] = inbox.address
        fourth = worker(site, "fourth")
        (reconciling,) = site.eventually(lambda: site.flow_runs("told", "reconcile"), 60)
        site.reaches(reconciling["id"], "COMPLETED")
        kill_tree(fourth)
    (message,) = inbox.messages
    assert message["title"] == "told failed" and "It keeps crashing" in message["message"]
    assert f"/flow-run/{id}" in message["message"]


def test_only_a_run_that_is_running_is_crashed_for_its_silence(site):
    """With the automation as release 0.1.0 installed it, and as its user has edited it."""
    found = site.automation("notice lost heartbeats")
    crash = {"type": "change-flow-run-state", "state": "CRASHED", "name": "Crashed"}
    actions = [crash, {"type": "do-nothing"}]
    old = {"name": found["name"], "trigger": found["trigger"] | {"within": 10}, "actions": actions}
    site.api("PUT", f"/automations/{found['id']}", old)
    site.api("DELETE", f"/automations/{site.automation('crash unresponsive runs')['id']}")
    with SyncPrefectClient(f"{site.prefect}/api") as client:
        automations.install(client, pooled=True)
    corrected = site.automation("notice lost heartbeats")
    assert (corrected["trigger"]["within"], corrected["actions"][1:]) == (10, actions[1:])

    def move(id, *types):
        for type in types:
            site.api("POST", f"/flow_runs/{id}/set_state", {"state": {"type": type}, "force": True})

    def beat(id):
        tag = {"prefect.resource.id": "prefect.tag.trainrelay", "prefect.resource.role": "tag"}
        resource = {"prefect.resource.id": f"prefect.flow-run.{id}"}
        event = {"event": automations.HEARTBEAT, "resource": resource, "related": [tag]}
        now = datetime.now(UTC).isoformat()
        site.api("POST", "/events", [event | {"id": str(uuid4()), "occurred": now}])

    flow = site.api("POST", "/flows/", {"name": "idle"})["id"]
    nightly = {"schedules": [{"schedule": {"interval": 86400}}], "tags": [automations.TAG]}
    made = site.api("POST", "/deployments/", {"name": "idle", "flow_id": flow} | nightly)["id"]
    site.api("POST", f"/deployments/{made}/schedule", {"min_runs": 2})
    # Prefect holds back the events of a tick that starts just after it was scheduled.
    found = site.api("POST", "/flow_runs/filter", {"deployments": {"id": {"any_": [made]}}})
    tick, lost_tick = (each["id"] for each in found[:2])
    prompt, late, lost = (
        site.api("POST", f"/deployments/{made}/create_flow_run", {})["id"] for _ in range(3)
    )
    for id in (tick, lost_tick, prompt, late, lost):
        move(id, "PENDING", "RUNNING")
        beat(id)
    with SyncPrefectClient(f"{site.prefect}/api") as client:
        scheduled_runs.release_events(client, lost_tick, client.read_flow_run_states(lost_tick)[0])
    time.sleep(3)  # the gap between the last heartbeat and the suspension
    for id in (tick, prompt, late):
        move(id, "PAUSED")
    beat(late)
    site.eventually(lambda: {site.state(id)["name"] for id in (lost, lost_tick)} == {"Crashed"}, 90)
    site.eventually(lambda: all(map(site.silence_was_noticed, (tick, late))), 60)
    site.set_wait("notice lost heartbeats", 120)
    assert [site.state(id)["name"] for id in (tick, prompt, late)] == ["Paused"] * 3


def test_deploy_names_a_pool_or_job_variable_that_does_not_exist(site):
    def refusal(*options):
        return site.command("deploy", "pooled.yaml", *options)["error"]["message"]

    assert "no work pool gpus; did you mean gpu?" in refusal("--pool", "gpus")
    assert "has no job variable image" in refusal("--pool", "gpu", "--job", "image=mine")
