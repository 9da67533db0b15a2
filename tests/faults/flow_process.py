"""The flow's process, for tests that kill, freeze or signal it. It prints how it ended.

It has the engine's retries and no Prefect, and borrows the tests' nursery, so that it starts in
a second. Arguments: the nursery's descriptor, a folder store or "mlflow", recipe, id, overrides.
"""

import logging
import os
import socket
import sys
from pathlib import Path
from unittest import mock

from tests.harness.project import train_to_the_end
from trainrelay.cli.result import CommandResult, run_and_exit
from trainrelay.process import fork_server
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.store.folder import FolderStore
from trainrelay.store.lookup import default_store


def main():
    nursery, where, recipe, id, *overrides = sys.argv[1:]
    if nursery:
        fork_server._server = mock.Mock(), socket.socket(fileno=int(nursery))
    os.environ["FLOW_PID"] = str(os.getpid())
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    store = default_store() if where == "mlflow" else FolderStore(Path(where))
    loaded = lifecycle.check_code(load(recipe, overrides))
    if os.environ.get("WAIT_FOR_START"):
        print("ready to start", file=sys.stderr, flush=True)
        sys.stdin.read()
    context = train_to_the_end(lifecycle.open_run(store, loaded, id))
    return CommandResult({"run_id": context.run.run_id})


if __name__ == "__main__":
    run_and_exit(main, as_json=True)
