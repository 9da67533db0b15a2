"""One `trainrelay serve`, used through Prefect's API and MLflow's registry."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

from benchmarks.nights.inbox import Inbox
from tests.flows.browser import chromium
from tests.harness.project import assert_same_state
from trainrelay.runs.report import describe

pytestmark = [pytest.mark.unattended, pytest.mark.timeout(600), pytest.mark.xdist_group("serve")]

UNEXPORTED = "export: {formats: []}"
RECIPES = {
    "plain": UNEXPORTED,
    "fragile": "train: {retries: 0}\npromote: {}",
    "staged": f"{UNEXPORTED}\nstages: [{{name: head, train: {{steps: 20}}}}, {{name: all}}]",
    "asking": "promote: {approval: true}",
    "nightly": f"""{UNEXPORTED}
data: {{train: {{target: known:Points}}, val: {{target: known:Points}}}}
train: {{retries: 0}}
schedule: {{cron: "0 0 29 2 *", skip_unchanged: true}}
notify: {{urls: "${{CHAT}}"}}""",
}
FILES = [f"{name}.yaml" for name in RECIPES]
OPEN_WEBSOCKET = """url => new Promise(done => {
    const socket = new WebSocket(url, "prefect");
    socket.onopen = () => done(true);
    socket.onerror = () => done(false);
})"""


KNOWN = """\
import tiny

class Points(tiny.Points):
    def fingerprint(self):
        return "always the same"
"""


@pytest.fixture(scope="module")
def inbox():
    with Inbox() as inbox:
        yield inbox


@pytest.fixture(scope="module", autouse=True)
def serving(site, inbox):
    site.environment["CHAT"] = inbox.address
    site.write("known.py", KNOWN)
    for name, text in RECIPES.items():
        site.write(f"{name}.yaml", f"extends: tiny.yaml\nname: {name}\n{text}\n")
    site.serve(*FILES)


def resumes(site, id):
    return [each["resumed_from"] for each in describe(site.run(id))["attempts"]]


def test_crash_in_the_second_stage_is_recovered_while_another_run_queues(site):
    with site.holding():
        id = site.trigger("staged")
        trainer = site.trainer()
        queued = site.trigger("plain", steps=3)
        site.flow_of(trainer).kill()
        site.gone(trainer)
        site.trainer(other_than=trainer)
        assert site.state(queued)["type"] == "SCHEDULED"
    site.reaches(id, "COMPLETED")
    site.reaches(queued, "COMPLETED")

    assert {"Crashed", "Recovering"} <= set(site.states(id))
    first, second, resumed = resumes(site, id)
    assert first is None and second == 20 and resumed >= 50
    assert_same_state(site.run(id), site.uninterrupted("staged.yaml"))
    tasks = site.of(id, "task_runs")
    assert {each["name"] for each in tasks} == {"train head", "train all"}
    assert {each["state_type"] for each in tasks} == {"COMPLETED", "CRASHED"}
    assert site.status_in_mlflow(id) == "FINISHED"


def test_killed_night_is_announced_and_an_unchanged_one_is_skipped(site, inbox):
    with site.holding():
        id = site.trigger("nightly")
        site.flow_of(site.trainer()).kill()
        site.reaches(id, "FAILED")
        (message,) = site.eventually(lambda: inbox.messages, 60)
    assert message["title"] == "nightly failed" and "killed by signal 9" in message["message"]
    assert site.prefect in message["message"] and site.run(id).run_id in message["message"]
    site.press(id, "Retry")
    site.reaches(id, "COMPLETED")
    site.reaches(unchanged := site.trigger("nightly"), "COMPLETED")
    assert f"since run {site.run(id).run_id}" in str(site.of(unchanged, "artifacts"))
    assert len(inbox.messages) == 1


def test_cancel_saves_stops_and_is_not_retried(site):
    with site.holding():
        id = site.trigger("plain")
        trainer = site.trainer()
        flow = site.flow_of(trainer)
        site.press(id, "Cancel")
        site.reaches(id, "CANCELLED")
        site.gone(trainer, flow)
    report = describe(site.run(id))
    assert report["status"] == "interrupted" and 55 <= report["step"] < 100
    assert site.status_in_mlflow(id) == "KILLED"
    assert site.states(id)[-1] == "Cancelled"
    site.stopped_cleanly(id)


def test_bad_values_are_refused_before_a_run_exists(site):
    path = f"/deployments/{site.deployment('plain')}/create_flow_run"
    answer = site.ask("POST", path, {"parameters": {"epochs": 0}})
    assert answer.status_code == 409 and "epochs" in answer.text

    id = site.trigger("plain", overrides=["model.args.trust_remote_code=true"])
    assert "a trigger may not change this key" in site.reaches(id, "FAILED")["message"]
    late = site.trigger("asking", overrides=["export.opset=99"])
    assert "export.opset is 99" in site.reaches(late, "FAILED")["message"]
    assert not {id, late} & {run["id"] for run in site.command("show")["runs"]}

    answer = site.ask("POST", path, {"parameters": {"overrides": ["data.db_password=hunter2"]}})
    assert answer.status_code == 409 and "a credential" in answer.text
    assert "hunter2" not in str(site.flow_runs("plain"))


def test_restarts_of_prefect_and_of_serve_lose_no_run(site):
    with site.holding():
        id = site.trigger("plain")
        trainer = site.trainer()
        for process in site.server.children():
            if "trainrelay.flows.server.embedded_prefect" in process.cmdline():
                (server,) = process.children()
        server.kill()
        site.gone(server)
        assert site.reaches(id, "RUNNING") and trainer.is_running()

        site.server.terminate()
        assert site.server.wait(120) == 128 + signal.SIGTERM
        site.gone(trainer)
        assert site.status_in_mlflow(id) == "KILLED"
        site.serve(*FILES, cold=True)
        trainer = site.trainer(other_than=trainer)

        everyone = site.server.children(recursive=True)
        assert trainer in everyone
        site.server.kill()
        site.gone(*everyone)
    site.serve(*FILES)
    site.reaches(id, "COMPLETED")
    assert len(resumes(site, id)) == 3
    assert_same_state(site.run(id), site.uninterrupted("plain.yaml"))


def test_a_button_does_not_fail_because_the_database_is_busy(site):
    def submit(_):
        later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}
        return client.post(url, json={"state": later}, auth=site.auth).status_code

    url = f"{site.prefect}/api/deployments/{site.deployment('plain')}/create_flow_run"
    with httpx.Client(trust_env=False, timeout=120) as client, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(submit, range(20))) == {201}


def test_run_from_the_command_line_shows_up(site):
    report = site.command("run", "plain.yaml", "train.steps=2", "--id", "by hand")
    flow_run = site.run("by hand").info().tags["trainrelay.flow_run"]
    assert report["status"] == "finished" and site.state(flow_run)["type"] == "COMPLETED"


def test_approval_waits_through_silence_cancel_and_crash_and_the_alias_candidate_asks_again(site):
    id = site.trigger("asking", steps=30)
    assert "asking version 1 may become the champion" in site.question(id)
    site.fall_silent(id)
    assert site.states(id)[-2:] == ["Running", "Suspended"]

    site.press(id, "Cancel")
    site.eventually(lambda: "trainrelay.approval_requests" not in site.version_tags("asking", 1))
    for shown in (describe(site.run(id)), site.version_tags("asking", 1), site.of(id, "artifacts")):
        assert "approval was cancelled" in str(shown) and "waits for approval" not in str(shown)

    site.press(id, "Retry")
    site.answer(id, "no")
    site.api("POST", f"/flow_runs/{id}/set_state", {"state": {"type": "CRASHED"}})
    site.reaches(id, "COMPLETED")
    assert site.states(id).count("Suspended") == 2 and "Recovering" in site.states(id)
    assert "approval was refused" in describe(site.run(id))["reason"]

    with site.connection.to("use the registry") as client:
        assert client.get_registered_model("asking").aliases == {}
        client.set_registered_model_alias("asking", "candidate", "1")
    (asked,) = site.eventually(lambda: site.flow_runs("asking", "promote"))
    assert "accuracy" in site.answer(asked["id"], "yes")
    site.reaches(asked["id"], "COMPLETED")
    with site.connection.to("use the registry") as client:
        version = client.get_model_version_by_alias("asking", "champion")
    assert json.loads(version.tags["trainrelay.decision.champion"])["promoted"]

    exported = site.trigger("asking", "export", formats=["torchscript"])
    site.reaches(exported, "COMPLETED")
    assert {each["format"] for each in describe(site.run(id))["exports"]} == {"onnx", "torchscript"}


def test_in_the_browser_the_printed_address_opens_prefects_websockets(site):
    def opens():
        return page.evaluate(OPEN_WEBSOCKET, f"{site.prefect.replace('http', 'ws')}/api/logs/out")

    with chromium(site.prefect) as page:
        page.goto(site.prefect)
        assert not opens()
        page.goto(f"{site.prefect}/api/health?token={site.token}")
        assert opens() and site.token not in page.url


def test_in_the_browser_a_run_is_started_paused_killed_retried_and_found_in_the_registry(site):
    def press(button, confirm):
        page.goto(f"{site.prefect}/v2/runs/flow-run/{id}")
        page.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name=button).click()
        dialog = page.get_by_role("alertdialog").or_(page.get_by_role("dialog"))
        dialog.get_by_role("button", name=confirm).click()
        expect(dialog).to_be_hidden()
        page.goto("about:blank")  # drawing the timeline takes a whole core

    with chromium(site.prefect, site.mlflow) as page:
        with site.holding():
            page.goto(f"{site.prefect}/v2/deployments/deployment/{site.deployment('fragile')}/run")
            page.get_by_label("Secret").fill(site.token)
            page.get_by_role("button", name="Log in").click()
            page.get_by_role("spinbutton", name="Epochs").fill("30")
            page.get_by_role("spinbutton", name="Learning rate").fill("0.004")
            page.get_by_role("button", name="Submit").click()
            expect(page.get_by_text("scheduled to start now")).to_be_visible()
            trainer = site.trainer()
            (id,) = [run["id"] for run in site.flow_runs("fragile")]
            flow = site.flow_of(trainer)
            press("Pause", "Pause")
            site.gone(trainer, flow)
            site.stopped_cleanly(id)
            paused_at = describe(site.run(id))["step"]
            assert site.state(id)["name"] == "Suspended" and paused_at > 55
            assert site.state(id)["state_details"]["pause_timeout"] is None
            # An edit of the recipe does not cost the paused run.
            with site.edited("fragile.yaml", "seed: 5"):
                press("Resume", "Resume")
                site.flow_of(site.trainer(other_than=trainer)).kill()
            assert "Retry resumes it" in site.reaches(id, "FAILED")["message"]
            assert "RUNNING" not in {task["state_type"] for task in site.of(id, "task_runs")}

        press("Retry", "Retry")
        site.eventually(lambda: site.state(id)["type"] != "FAILED")
        site.reaches(id, "COMPLETED")
        run = site.run(id)
        page.goto(run.info().tags["trainrelay.flow_run_url"])
        expect(page.get_by_text(f"resumes from step {paused_at}").first).to_be_visible()
        page.get_by_role("tab", name="Artifacts").click()
        for key in ("curves", "export-onnx", "promotion", "mlflow-run"):
            expect(page.get_by_text(key).first).to_be_visible()
        for verdict in ("passed: export step", "version 1 promoted"):
            expect(page.get_by_text(verdict).first).to_be_visible()
        page.get_by_role("link").filter(has_text="curves").click()
        # At its own width or more, the picture's 13 pixel labels are at least that high.
        curves = page.get_by_alt_text("artifact-image")
        expect(curves).to_have_js_property("naturalWidth", 580)
        assert curves.bounding_box()["width"] >= 580

        page.goto(run.url(site.mlflow))
        expect(page.get_by_text("fragile-train").first).to_be_visible()
        page.get_by_role("link", name="Runs", exact=True).first.click()
        expect(page.locator("a[href*='/models/fragile/versions/1']").first).to_be_attached()
        expect(page.get_by_text("trainrelay ledger")).to_have_count(0)
        page.goto(f"{site.mlflow}/#/models/fragile/versions/1")
        expect(page.get_by_text("Promoted to champion on").first).to_be_visible()

        page.goto(f"{site.mlflow}/#/models/fragile")
        row = page.get_by_role("row").filter(has_text="Version 1")
        expect(row.get_by_role("status", name="champion", exact=True)).to_be_visible()

    assert resumes(site, id) == [None, paused_at, paused_at]
    name = site.api("GET", f"/flow_runs/{id}")["name"]
    *stopped, last = [each["ended"] for each in site.command("show", name)["attempts"]]
    assert ([each["kind"] for each in stopped], last) == (["interrupted", "killed"], "finished")
    twin = site.uninterrupted("fragile.yaml", "train.epochs=30", "train.optimizer.args.lr=0.004")
    assert_same_state(site.run(id), twin)
