"""The installed command, with Prefect. These are slow, so each does several things."""

import json
import os
import signal
from contextlib import suppress

import psutil
import pytest
from prefect import get_client

from tests.faults import scene
from tests.faults.scene import at, hooks, resumed_from
from tests.harness.commands import with_fork_server
from trainrelay.store.lookup import default_store, find_run

NO_EXPORT = "export.formats=[]"


@pytest.mark.slow
def test_ctrl_c_then_sigterm_then_sigkill_of_everything(project, assert_unharmed):
    stops = hooks(at(3, "await_sigterm"), at(9, "await_sigterm"), at(17, "pause", saved=15))
    command = "run", project.recipe, stops, NO_EXPORT, "data.workers=1", "--id", "one", "--json"
    for number, step in ((signal.SIGINT, 3), (signal.SIGTERM, 9)):
        process = project.start(*command, **with_fork_server({"start_new_session": True}))
        scene.paused_trainer(project)
        os.killpg(process.pid, number)  # as a terminal does
        out, err = process.communicate(timeout=scene.DEADLINE)
        report = json.loads(out)
        assert process.returncode == 128 + number, err
        assert (report["status"], report["step"]) == ("interrupted", step)
        assert f"trainrelay resume {report['run_id']}" in err and "Traceback" not in err
        assert scene.status(project.run()) == ("interrupted", "interrupted")
        with get_client(sync_client=True) as client:
            flow_run = client.read_flow_run(project.run().info().tags["trainrelay.flow_run"])
        assert flow_run.state.is_cancelled()

    process = project.start("resume")
    scene.paused_trainer(project)
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.communicate()
    assert scene.status(project.run()) == ("interrupted", "killed")

    project.flows.resume()
    assert resumed_from(project.run()) == [None, 3, 9, 15]
    assert_unharmed(project.run())


@pytest.mark.slow
def test_four_runs_start_at_once_in_an_empty_home(project, assert_unharmed, monkeypatch):
    home = project.root / "empty"
    environment = {"TRAINRELAY_HOME": str(home), "PREFECT_API_URL": None}
    options = with_fork_server({"env": environment})
    processes = [
        project.start("run", project.recipe, NO_EXPORT, "--id", id, **options) for id in "abcd"
    ]
    for process in processes:
        _, err = process.communicate()
        assert process.returncode == 0, err
    monkeypatch.setenv("TRAINRELAY_HOME", str(home))
    assert len(default_store().search()) == 4
    for id in "abcd":
        assert_unharmed(find_run(default_store(), id))
