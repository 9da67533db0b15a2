"""`trainrelay deploy`: a Prefect server, an MLflow server with basic auth, and process workers."""

import os
import shutil

import pytest

from tests.harness.project import assert_same_state
from tests.harness.servers import mlflow_server, prefect_server
from tests.operations.installation import flow_of, kill_tree
from trainrelay.runs.report import describe
from trainrelay.store.mlflow_client import Connection

pytestmark = [pytest.mark.unattended, pytest.mark.timeout(900)]

PASSWORD, TOKEN = "correct-horse-battery", "token-of-the-data-lake"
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
    with (
        prefect_server(site.root / "prefect") as site.prefect,
        mlflow_server(site.root / "mlflow", password=PASSWORD) as site.mlflow,
        pytest.MonkeyPatch.context() as patch,
    ):
        uri = site.mlflow.replace("://", f"://admin:{PASSWORD}@")
        settings = {"MLFLOW_TRACKING_URI": uri, "LAKE_TOKEN": TOKEN}
        for name, value in settings.items():
            patch.setenv(name, value)
        site.connection = Connection.from_environment()
        site.environment |= settings | {"PREFECT_API_URL": f"{site.prefect}/api"}
        site.write("pooled.yaml", RECIPE)
        site.write("loud.py", LOUD)
        assert site.start("prefect", "work-pool", "create", "gpu", "--type", "process").wait() == 0
        printed = site.command("deploy", "pooled.yaml", "--pool", "gpu")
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


def shorten(site, name, seconds):
    """As a user may, in Prefect's UI."""
    wanted = {"automations": {"name": {"any_": [f"trainrelay: {name}"]}}}
    (found,) = site.api("POST", "/automations/filter", wanted)
    edited = {key: found[key] for key in ("name", "description", "enabled", "trigger", "actions")}
    edited["trigger"]["within"] = seconds
    site.api("PUT", f"/automations/{found['id']}", edited)


def test_run_outlives_its_machine_and_its_process_and_leaks_no_secret(site):
    shorten(site, "notice lost heartbeats", 45)
    first = worker(site, "first")
    with site.holding():
        id = site.trigger("pooled")
        trainer = site.trainer()
        kill_tree(first)
        site.gone(trainer)
        shutil.rmtree(site.root / "first")
        second = worker(site, "second")
        trainer = site.trainer(other_than=trainer)
        flow_of(trainer).kill()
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


def test_cancel_saves_and_is_not_taken_for_a_crash(site):
    third = worker(site, "third")
    with site.holding():
        id = site.trigger("pooled", seed=1)
        trainer = site.trainer()
        site.api("POST", f"/flow_runs/{id}/set_state", {"state": {"type": "CANCELLING"}})
        site.reaches(id, "CANCELLED")
        site.gone(trainer)
    site.eventually(lambda: site.status_in_mlflow(id) == "KILLED", 60)
    kill_tree(third)
    assert describe(site.run(id))["step"] >= 55
    assert not {"Crashed", "Recovering"} & set(site.states(id))


def test_deploy_names_a_pool_or_job_variable_that_does_not_exist(site):
    def refusal(*options):
        return site.command("deploy", "pooled.yaml", *options)["error"]["message"]

    assert "no work pool gpus; did you mean gpu?" in refusal("--pool", "gpus")
    assert "has no job variable image" in refusal("--pool", "gpu", "--job", "image=mine")
