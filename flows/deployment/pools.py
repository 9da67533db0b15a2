"""The work pool that `deploy` is given, and the queue in it that makes runs take turns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound

from trainrelay.errors import UsageError, suggestion
from trainrelay.secrets import without_credentials
from trainrelay.store.mlflow.client import Connection

_REMOTE = ("http", "databricks", "postgresql", "mysql", "mssql")


@dataclass(frozen=True)
class WorkPool:
    name: str
    queue: str
    job_variables: Mapping[str, Any]
    poll: int | None
    """Seconds between looks at the alias `candidate`."""


def prepare(client: SyncPrefectClient, pool: WorkPool) -> int | None:
    """Check the pool, and make its queue unless it exists. Returns how many may run at once."""
    pools = {each.name: each for each in client.read_work_pools()}
    if (found := pools.get(pool.name)) is None:
        raise UsageError(
            f"Prefect has no work pool {pool.name}{suggestion(pool.name, pools)}\n"
            "To make one: prefect work-pool create NAME --type process"
        )
    if found.type != "process" and not Connection.from_environment().uri.startswith(_REMOTE):
        raise UsageError(
            f"the jobs of a {found.type} pool cannot reach a store on this machine's disk; "
            "set MLFLOW_TRACKING_URI to a server"
        )
    _check_variables(pool, found.base_job_template.get("variables", {}).get("properties", {}))
    try:
        return client.read_work_queue_by_name(pool.queue, pool.name).concurrency_limit
    except ObjectNotFound:
        # A queue's limit is counted from the runs' states. A deployment's own limit rests on
        # leases, which a server forgets when it restarts, and it would crash the run.
        client.create_work_queue(pool.queue, concurrency_limit=1, work_pool_name=pool.name)
        return 1


def _check_variables(pool: WorkPool, known: Mapping[str, Any]) -> None:
    for name, value in pool.job_variables.items():
        if name not in known:  # Prefect would ignore it without a word
            raise UsageError(
                f"the pool {pool.name} has no job variable {name}{suggestion(name, known)}"
            )
        if without_credentials(str(value)) != str(value):
            raise UsageError(
                f"the job variable {name} holds a secret, which Prefect would store and show; "
                "put it in the worker's environment, or in a secret of the cluster"
            )
