"""One site of a user's: recipes, long-lived commands, and Prefect's API as its UI uses it."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

import httpx
import psutil

from tests.harness import tiny
from tests.harness.commands import with_fork_server
from tests.harness.project import train_to_the_end
from trainrelay.flows.serve import flow_process
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.store.folder import FolderStore
from trainrelay.store.lookup import find_run
from trainrelay.store.mlflow.runs import MlflowStore

# 7 steps an epoch and 280 in all. A held run lasts minutes, and has a checkpoint at step 50.
RECIPE = """\
name: tiny
model: {target: tiny:Net}
data:
  train: {target: tiny:Points, args: {noise: 0.1}}
  val: {target: tiny:Points, args: {count: 200, seed: 1}}
  batch_size: 8
train:
  epochs: 40
  optimizer: {target: torch.optim:AdamW, args: {lr: 0.002}}
  hooks: [{target: held:Hold, args: {step: 55}}]
monitor: {every: {steps: 50}}
checkpoint: {every: {steps: 50}}
"""
ENDED = ("COMPLETED", "FAILED", "CANCELLED")
_EVENT = ("event", "resource", "related")


class Site:
    def __init__(self, root):
        self.root, self.folder, self.log = root, root / "project", root / "log"
        self.folder.mkdir()
        for file in (tiny.__file__, Path(__file__).with_name("held.py")):
            shutil.copy(file, self.folder)
        self.write("tiny.yaml", RECIPE)
        self.log.touch()
        self.environment = os.environ | {
            "TRAINRELAY_HOME": str(root / "home"),
            "HOLD": str(root),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        self.environment.pop("PREFECT_API_AUTH_STRING", None)
        self.server = self.prefect = self.mlflow = self.connection = self.auth = None
        # No connection is kept, because the tests kill servers.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._processes, self._http = [], httpx.Client(trust_env=False, timeout=60, limits=limits)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    @contextmanager
    def edited(self, name, line):
        text = (self.folder / name).read_text()
        self.write(name, f"{text}{line}\n")
        try:
            yield
        finally:
            self.write(name, text)

    def start(self, *command, cwd=None, env=None, stdout=None, cold=False):
        """A trainrelay command borrows the tests' fork server, unless it is to start `cold`."""
        options = {"cwd": cwd or self.folder, "env": self.environment | (env or {})}
        if command[0] == "trainrelay" and not cold:
            options = with_fork_server(options)
        with self.log.open("a") as log:
            process = psutil.Popen(command, stdout=stdout or log, stderr=log, **options)
        self._processes.append(process)
        return process

    def command(self, *arguments):
        process = self.start("trainrelay", *arguments, "--json", stdout=subprocess.PIPE)
        return json.loads(process.communicate(timeout=300)[0])

    def serve(self, *recipes, cold=False):
        """At the addresses that it had before, if it has served."""
        ports = [url.rpartition(":")[2] if url else "0" for url in (self.prefect, self.mlflow)]
        options = ["--prefect-port", ports[0], "--mlflow-port", ports[1], "--json"]
        with (out := self.root / "addresses").open("w") as file:
            self.server = self.start(
                "trainrelay", "serve", *recipes, *options, stdout=file, cold=cold
            )
        self.eventually(lambda: out.read_text().endswith("}\n"))
        printed = json.loads(out.read_text())
        assert printed["error"] is None
        self.prefect, self.mlflow = printed["prefect"], printed["mlflow"]
        self.token = Path(printed["token_file"]).read_text()
        self.auth = ("tester", self.token)
        assert self.token not in out.read_text()

    def close(self):
        for process in self._processes:
            kill_tree(process)
            process.wait()
        self._http.close()

    def eventually(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while True:
            with suppress(httpx.TransportError):
                if found := condition():
                    return found
            assert time.monotonic() < deadline, self.log.read_text()[-4000:]
            time.sleep(0.2)

    def ask(self, method, path, body=None):
        """Like Prefect's client, it asks again if the server's SQLite was busy."""
        url = f"{self.prefect}/api{path}"
        for _ in range(20):
            answer = self._http.request(method, url, json=body, auth=self.auth)
            if answer.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                break
            time.sleep(0.1)
        return answer

    def api(self, method, path, body=None):
        answer = self.ask(method, path, body).raise_for_status()
        return answer.json() if answer.content else None

    def deployment(self, name="tiny", kind="run"):
        return self.api("GET", f"/deployments/name/trainrelay-{kind}/{name}")["id"]

    def trigger(self, name="tiny", kind="run", **parameters):
        path = f"/deployments/{self.deployment(name, kind)}/create_flow_run"
        return self.api("POST", path, {"parameters": parameters})["id"]

    def flow_runs(self, name="tiny", kind="run"):
        wanted = {"deployments": {"id": {"any_": [self.deployment(name, kind)]}}}
        return self.api("POST", "/flow_runs/filter", wanted | {"sort": "EXPECTED_START_TIME_ASC"})

    def state(self, id):
        return self.api("GET", f"/flow_runs/{id}")["state"]

    def states(self, id):
        found = self.api("GET", f"/flow_run_states/?flow_run_id={id}")
        found.sort(key=lambda each: datetime.fromisoformat(each["timestamp"]))
        return [each["name"] for each in found]

    def reaches(self, id, *types):
        """Fails at once if the run ends in any other way."""
        state = self.eventually(lambda: (now := self.state(id))["type"] in (*types, *ENDED) and now)
        assert state["type"] in types, f"{state['message']}\n{self.log.read_text()[-4000:]}"
        return state

    def of(self, id, what):
        """A flow run's `logs`, `task_runs` or `artifacts`."""
        key, field = ("flow_runs", "id") if what == "task_runs" else (what, "flow_run_id")
        return self.api("POST", f"/{what}/filter", {key: {field: {"any_": [id]}}})

    def press(self, id, button):
        """The requests that Prefect's pages send."""
        timeout = (datetime.now(UTC) + timedelta(seconds=300)).isoformat()
        details = {"pause_reschedule": True, "pause_timeout": timeout}
        state = {
            "Cancel": {"type": "CANCELLING", "name": "Cancelling"},
            "Pause": {"type": "PAUSED", "name": "Suspended", "state_details": details},
            "Retry": {"type": "SCHEDULED", "name": "AwaitingRetry"},
        }[button]
        self.api("POST", f"/flow_runs/{id}/set_state", {"state": state, "force": True})

    def question(self, id):
        """What Resume shows, once the run asks for approval."""
        keys = self.reaches(id, "PAUSED")["state_details"]["run_input_keyset"]
        path = f"/flow_runs/{id}/input/{keys['description']}"
        return self.eventually(lambda: (shown := self.ask("GET", path)).is_success and shown.text)

    def answer(self, id, approve):
        shown = self.question(id)
        self.api("POST", f"/flow_runs/{id}/resume", {"run_input": {"approve": approve}})
        return shown

    def events(self, id, name):
        """Those about a flow run, the newest first."""
        about = {"id": [f"prefect.flow-run.{id}"]}
        wanted = {"any_resource": about, "event": {"prefix": [f"prefect.{name}"]}}
        return self.api("POST", "/events/filter", {"filter": wanted})["events"]

    def automation(self, name):
        wanted = {"automations": {"name": {"any_": [f"trainrelay: {name}"]}}}
        (found,) = self.api("POST", "/automations/filter", wanted)
        return found

    def set_wait(self, automation, seconds):
        """As a user may, in Prefect's UI. It allows no less than 10 s."""
        found = self.automation(automation)
        edited = {key: found[key] for key in ("name", "description", "trigger", "actions")}
        edited["trigger"]["within"] = seconds
        self.api("PUT", f"/automations/{found['id']}", edited)

    def fall_silent(self, id):
        """The run's last heartbeat comes again, and 10 s stand for the 120 that follow it."""
        self.set_wait("notice lost heartbeats", 10)
        last = self.eventually(lambda: self.events(id, "flow-run.heartbeat"))[0]
        now = {"id": str(uuid4()), "occurred": datetime.now(UTC).isoformat()}
        self.api("POST", "/events", [{key: last[key] for key in _EVENT} | now])
        self.eventually(lambda: self.silence_was_noticed(id))
        self.set_wait("notice lost heartbeats", 120)

    def silence_was_noticed(self, id):
        return {"prefect.automation.action.executed", "prefect.automation.action.failed"} & {
            each["event"] for each in self.events(id, "automation.action")
        }

    def stopped_cleanly(self, id):
        """Neither the flow run's log nor its tasks speak of a crash."""
        self.eventually(lambda: "Finished in state" in str(self.flow_log(id)[-1:]))
        self.eventually(lambda: "CANCELLED" in self.task_states(id))
        assert "CRASHED" not in self.task_states(id)
        assert not {"Crashed", "Recovering"} & set(self.states(id))
        assert [each["message"] for each in self.of(id, "logs") if each["level"] >= 40] == []

    def flow_log(self, id):
        return [each["message"] for each in self.of(id, "logs") if not each["task_run_id"]]

    def task_states(self, id):
        return {each["state_type"] for each in self.of(id, "task_runs")}

    def version_tags(self, model, version):
        with self.connection.to("read a version") as client:
            return client.get_model_version(model, str(version)).tags

    def run(self, id):
        return find_run(MlflowStore(self.connection), id)

    def status_in_mlflow(self, id):
        with self.connection.to("read the status") as client:
            return client.get_run(self.run(id).run_id).info.status

    def uninterrupted(self, recipe, *overrides):
        source, store = load(self.folder / recipe, overrides), FolderStore(self.root / "store")
        return train_to_the_end(lifecycle.open_run(store, source, str([recipe, overrides]))).run

    @contextmanager
    def holding(self):
        (self.root / "hold").touch()
        try:
            yield
        finally:
            (self.root / "hold").unlink()
            (self.root / "trainer").unlink(missing_ok=True)

    def trainer(self, other_than=None):
        """The process of the held run, once it has a checkpoint."""
        file = self.root / "trainer"
        pid = other_than and other_than.pid
        self.eventually(lambda: file.exists() and int(file.read_text()) != pid)
        return psutil.Process(int(file.read_text()))

    def flow_of(self, trainer):
        """The process of the flow. `serve` starts it beside the fork server, a worker above it."""
        if self.server:
            flows = (each for each in self.server.children() if _is_alive(each))
            return next(each for each in flows if flow_process.__name__ in each.cmdline())
        return next(each for each in trainer.parents() if each.cmdline() != trainer.cmdline())

    def gone(self, *processes):
        self.eventually(lambda: not any(map(_is_alive, processes)), 60)


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
