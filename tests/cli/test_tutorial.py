"""The commands of docs/tutorial.md, in a shell. Only the ports are changed."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.harness import pages
from tests.harness.commands import with_fork_server


def eventually(condition, process):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.5)
    return found


@pytest.mark.unattended
@pytest.mark.timeout(900)
def test_the_tutorial_ends_with_a_nightly_schedule_and_a_named_answer(tmp_path):
    for name, text in pages.files("tutorial.md").items():
        (tmp_path / name).write_text(text)
    environment = {key: value for key, value in os.environ.items() if key != "TRAINRELAY_HOME"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    environment["NO_PROXY"] = environment["no_proxy"] = "127.0.0.1"
    options = {"cwd": tmp_path, "env": environment, "text": True}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    commands = [block.replace("5001", port) for block in pages.blocks("tutorial.md", "sh")]
    check, first, worse, nightly, endpoint, ask, predict = commands

    def shell(script):
        """Only the first run imports torch for itself, as every command of a user's does."""
        chosen = options if script == first else with_fork_server(options)
        return subprocess.run(["bash", "-ec", script], capture_output=True, **chosen)

    @contextmanager
    def in_background(script):
        with (tmp_path / "out").open("w") as out:
            process = psutil.Popen(["bash", "-ec", script], stdout=out, **with_fork_server(options))
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()

    for script, says in [
        (check, "ok      processor"),
        (first, "wine version 1, promoted to champion"),
        (worse, "wine version 2, not promoted"),
        (predict, '{"label": "barolo", "score": 0.9'),
    ]:
        done = shell(script)
        assert done.returncode == 0 and says in done.stdout, done.stdout + done.stderr

    with in_background(endpoint) as server:
        answer = json.loads(eventually(lambda: shell(ask).stdout, server))
    assert [each["label"] for each in answer["predictions"]] == ["barolo"]

    with in_background(f"{nightly.strip()} --prefect-port 0 --mlflow-port 0") as server:
        printed = eventually(
            lambda: re.search(r"Prefect +(http\S+)", (tmp_path / "out").read_text()), server
        )
        with httpx.Client(trust_env=False, timeout=60) as browser:
            browser.get(printed[1])
            found = browser.post(httpx.URL(printed[1]).join("/api/deployments/filter"))
    schedules = [each["schedule"] for made in found.json() for each in made["schedules"]]
    assert [(each["cron"], each["timezone"]) for each in schedules] == [
        ("0 2 * * *", "Europe/Paris")
    ]
