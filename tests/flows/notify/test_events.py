"""Each event of a run is told once, whoever notices it."""

import json
from uuid import uuid4

import pytest
from prefect import get_client, states

from tests.harness.project import RECIPE
from trainrelay.errors import CodeError, Outage, RecipeError
from trainrelay.flows import approval
from trainrelay.flows.deployment import deployments, failed_runs
from trainrelay.flows.links import FLOW_RUN_TAG
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.process.tether import reserve_port
from trainrelay.recipe.load import load
from trainrelay.registry.launch import roll_back
from trainrelay.registry.request import Approval
from trainrelay.store.status import RunOutcome, mark_running, read_status, record_outcome

BROKEN = "data.prepare.target=builtins:input", "train.retries=0"
SHORT = "train.epochs=1", "promote={}"


@pytest.fixture
def client(prefect_url):
    with get_client(sync_client=True) as client:
        yield client


def test_failure_is_told_once_however_often_the_run_is_retried(project, inbox, monkeypatch):
    with pytest.raises(CodeError):
        project.flow(*BROKEN)
    run_id = project.run().run_id
    (message,) = inbox.messages
    assert "EOFError" in message["message"] and f"/runs/{run_id}" in message["message"]
    assert "/runs/flow-run/" in message["message"]

    for receipt in (project.home / "notified").iterdir():  # as on another machine
        receipt.unlink()
    with pytest.raises(CodeError):
        project.flows.resume(run_id)
    assert inbox.titles == ["tiny failed"]
    stored = b"".join(file.read_bytes() for file in project.home.rglob("*") if file.is_file())
    assert b"${CHAT}" in stored and b"T0K3N" not in stored


def test_night_that_fails_before_it_has_a_run_is_told(project, inbox, monkeypatch):
    with pytest.raises(RecipeError):
        project.flow("model.args.width=${WIDTH}", id="unset")
    with pytest.raises(RecipeError):
        project.flow("model.target=tiny:Nat", id="mistyped")
    with reserve_port() as closed:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        for _ in range(2):
            with pytest.raises(Outage):
                project.flow("checkpoint.outage=0", id="down")
    causes = ["environment variable WIDTH", "tiny has no Nat", "Connection refused"]
    assert inbox.titles == ["tiny failed"] * 3
    for cause, message in zip(causes, inbox.messages, strict=True):
        assert cause in message["message"] and "/runs/flow-run/" in message["message"]


@pytest.mark.slow
def test_command_tells_once_of_a_failure_in_its_flow_or_before_it(project, inbox):
    assert project.cli("run", project.recipe, *BROKEN).code == 1
    with reserve_port() as closed:
        away = {"PREFECT_API_URL": f"http://127.0.0.1:{closed.getsockname()[1]}/api"}
        assert project.cli("run", project.recipe, env=away).code == 1
    assert inbox.titles == ["tiny failed"] * 2
    assert "cannot reach Prefect" in inbox.messages[1]["message"]


@pytest.mark.slow
def test_each_decision_is_told_once(project, inbox):
    project.use_mlflow()
    for id in ("first", "first", "equal", "equal"):
        run_pipeline(project.open(*SHORT, id=id), PLAIN_TASKS)
    promoted = "tiny version {} was promoted to champion".format
    told = [promoted(1), "tiny version 2 was declined as champion"]
    assert inbox.titles == told
    reason = json.loads(project.run("equal").info().tags["trainrelay.promotion"])["reason"]
    assert reason in inbox.messages[1]["message"]

    for _ in range(2):
        project.flows.promote("tiny", 2, force=True)
    run_pipeline(project.open(*SHORT, id="equal"), PLAIN_TASKS)
    assert inbox.titles == [*told, promoted(2)]
    roll_back("tiny", "champion")
    project.flows.promote("tiny", 2, force=True)
    assert inbox.titles == [*told, promoted(2), promoted(2)]


@pytest.mark.slow
def test_question_is_told_once_and_so_is_its_answer(project, inbox, monkeypatch):
    asking = *SHORT, "promote.approval=true"
    project.use_mlflow()
    run_pipeline(project.open(*asking), PLAIN_TASKS)
    monkeypatch.setattr(approval, "_ask", lambda *_: Approval(None, granted=True))
    assert project.flow(*asking)["promoted"]
    assert inbox.titles == [
        "tiny version 1 is awaiting approval to become the champion",
        "tiny version 1 was promoted to champion",
    ]


def test_next_night_tells_of_a_command_that_was_killed(project, inbox, client):
    flow_run = client.create_flow_run(project.flows.run, state=states.Running()).id
    run = project.open(*BROKEN, id="killed").run
    run.set_tags({FLOW_RUN_TAG: str(flow_run)})
    record_outcome(run, RunOutcome.because("interrupted", "killed", "its process 7 is gone"))
    run.set_status("running")
    for _ in range(2):
        with pytest.raises(RecipeError):
            project.flow("model.target=tiny:Nat", id="next")
    causes = [each["message"].partition("\n")[0] for each in inbox.messages]
    assert len(causes) == 2 and causes[0] == "its process 7 is gone"


@pytest.mark.parametrize("has_run", [True, False, "without a recipe"])
def test_flow_run_that_something_else_marks_failed_is_told_once(project, inbox, client, has_run):
    project.use_mlflow()
    name = f"nightly-{uuid4().hex}"
    project.write(
        "recipe.yaml", RECIPE.replace("tiny\n", f"{name}\n", 1) + "notify: {urls: '${CHAT}'}"
    )
    deployment = deployments.create(client, [load(project.recipe)])[0]
    id = client.create_flow_run_from_deployment(deployment.id).id
    if has_run:
        run = project.open(id=str(id)).run
        run.set_tags({FLOW_RUN_TAG: str(id)})
        mark_running(run)
    if has_run == "without a recipe":
        run.files.delete("recipe.yaml")
    for _ in range(2):  # The second time round follows a Retry.
        for state in (states.Running(), states.Failed(message="It keeps crashing.")):
            client.set_flow_run_state(id, state, force=True)
            failed_runs.handle_failed_runs(client, [name])
    (message,) = inbox.messages
    assert message["title"] == f"{name} failed" and f"/flow-run/{id}" in message["message"]
    assert "It keeps crashing." in message["message"]
    assert not has_run or read_status(run.info()).status == "failed"
