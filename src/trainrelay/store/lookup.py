"""The store that the environment names, and the run that a user means."""

import re

from trainrelay.errors import UsageError
from trainrelay.store.base import Run, Store


def default_store() -> Store:
    # Imported here, so that the folder store works where MLflow is not installed.
    from trainrelay.store.mlflow.client import Connection
    from trainrelay.store.mlflow.runs import MlflowStore

    return MlflowStore(Connection.from_environment())


def find_checkpoint_run(store: Store, reference: str) -> tuple[Run, str | int]:
    """The run in `RUN[@best|@latest|@STEP]`, and which of its checkpoints is meant."""
    name, at, which = reference.rpartition("@")
    if not at or store.search(reference):  # an id may hold an @ of its own
        return find_run(store, reference), "best"
    if not re.fullmatch(r"best|latest|[0-9]{1,18}", which):
        raise UsageError(f"{reference}: after @ comes best, latest or a step")
    return find_run(store, name), int(which) if which.isdecimal() else which


def find_run(store: Store, reference: str) -> Run:
    """The run whose run id, `--id` or name in the pages is `reference`."""
    found = store.search(reference)
    if not found:
        raise UsageError(f"no run {reference} in {store}; `trainrelay show` lists the runs")
    if len(found) > 1:
        choices = ", ".join(f"{run.run_id} ({run.name})" for run in found)
        raise UsageError(f"several runs have the id or name {reference}; name one of {choices}")
    return store.run(found[0])
