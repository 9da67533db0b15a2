"""The flow's process, for tests that kill, freeze or signal it. It prints how it ended.

It runs the real pipeline without Prefect. To spare each test the imports, this program stays up
and forks one flow for each request. A flow borrows the tests' fork server.
"""

import importlib
import json
import logging
import os
import socket
import sys
from pathlib import Path

from trainrelay.cli.result import CommandResult, run_and_exit
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.process import fork_server
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.store.folder import FolderStore
from trainrelay.store.lookup import default_store


def serve(requests):
    """A request brings a pipe for the flow's pid and exit code, and then the flow's descriptors."""
    while True:
        message, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 5)
        if not message:
            return
        request = json.loads(message)
        if request["store"] == "mlflow":
            for module in ("tracking", "model_registry"):
                importlib.import_module(f"mlflow.store.{module}.sqlalchemy_store")
        if not (starter := os.fork()):
            requests.close()
            if not os.fork():  # so that this server has no child to wait for
                keep(request, *descriptors)
            os._exit(0)
        os.waitpid(starter, 0)
        for descriptor in descriptors:
            os.close(descriptor)


def keep(request, status, *descriptors):
    if not (pid := os.fork()):
        os.close(status)
        become_flow(request, descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    os.write(status, b"%d\n" % pid)
    os.write(status, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def become_flow(request, descriptors):
    for number, descriptor in enumerate(descriptors[:3]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for shared in descriptors[3:]:
        fork_server._server = fork_server.ForkServer(0, socket.socket(fileno=shared), None)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"], FLOW_PID=str(os.getpid()))
    run_and_exit(lambda: run(request["store"], *request["arguments"]), as_json=True)


def run(where, recipe, id, *overrides):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    store = default_store() if where == "mlflow" else FolderStore(Path(where))
    loaded = lifecycle.check_code(load(recipe, ["export.formats=[]", *overrides]))
    if os.environ.get("WAIT_FOR_START"):
        print("ready to start", file=sys.stderr, flush=True)
        sys.stdin.read()
    run_pipeline(context := lifecycle.open_run(store, loaded, id), PLAIN_TASKS)
    return CommandResult({"run_id": context.run.run_id})


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
