"""A Prefect work pool: what `deploy` checks of it and of the store, and what it gives its jobs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolUpdate
from prefect.exceptions import ObjectNotFound

from trainrelay.disk.mounts import is_shared
from trainrelay.errors import UsageError, suggestion
from trainrelay.flows.deployment import job_environment
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.secrets import without_credentials
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.files import files_at
from trainrelay.store.mlflow.runs import MlflowStore

log = logging.getLogger(__name__)

_REMOTE = ("http", "databricks", "postgresql", "mysql", "mssql")
_DEFAULT_ENV = {"TRAINRELAY_POOL": "1"}
"""A worker fills in `{{ $NAME }}` only if its pool has a default for `env`, whatever that is."""


@dataclass
class WorkPool:
    name: str
    queue: str
    job_variables: Mapping[str, Any]
    poll: int | None
    """Seconds between looks at the alias `candidate`."""
    _passed_on: dict[str, dict[str, str]] = field(default_factory=dict, init=False)
    """The references to the worker's variables, by recipe."""

    def prepare(self, client: SyncPrefectClient, recipes: Sequence[LoadedRecipe]) -> int | None:
        """Check the pool, and make its queue unless it exists. Returns how many run at once."""
        pools = {each.name: each for each in client.read_work_pools()}
        if (found := pools.get(self.name)) is None:
            raise UsageError(
                f"Prefect has no work pool {self.name}{suggestion(self.name, pools)}\n"
                "To make one: prefect work-pool create NAME --type process"
            )
        known = found.base_job_template.get("variables", {}).get("properties", {})
        self._check_job_variables(known)
        addresses = [store_addresses(each.recipe.name, found.type) for each in recipes]
        if found.type != "process" and self._enable_references(client, found.base_job_template):
            for loaded, store in zip(recipes, addresses, strict=True):
                self._passed_on[loaded.recipe.name] = job_environment.references(loaded, store)
        try:
            return client.read_work_queue_by_name(self.queue, self.name).concurrency_limit
        except ObjectNotFound:
            # A queue's limit is counted from the runs' states. A deployment's own limit rests on
            # leases, which a server forgets when it restarts, and it would crash the run.
            client.create_work_queue(self.queue, concurrency_limit=1, work_pool_name=self.name)
            return 1

    def job_variables_for(self, loaded: LoadedRecipe) -> dict[str, Any]:
        variables = dict(self.job_variables)
        if references := self._passed_on.get(loaded.recipe.name):
            variables["env"] = references | variables.get("env", {})
        return variables

    def _check_job_variables(self, known: Mapping[str, Any]) -> None:
        for name, value in self.job_variables.items():
            if name not in known:  # Prefect would ignore it without a word
                raise UsageError(
                    f"the pool {self.name} has no job variable {name}{suggestion(name, known)}"
                )
            if without_credentials(str(value)) != str(value):
                raise UsageError(
                    f"the job variable {name} holds a secret, which Prefect would store and show; "
                    "put it in the worker's environment, or in a secret of the cluster"
                )

    def _enable_references(self, client: SyncPrefectClient, template: dict[str, Any]) -> bool:
        """False if the pool's template has no map `env`, as when it was made a Kubernetes list."""
        variable = template.get("variables", {}).get("properties", {}).get("env", {})
        # A default would replace a list in the job's configuration, with the secrets that it names.
        is_listed = isinstance(template.get("job_configuration", {}).get("env"), list)
        if is_listed or variable.get("type") != "object":
            log.warning(
                "the pool %s has no job variable env that is a map, so its jobs get none of the "
                "worker's variables; set those of the recipe and the store in its template",
                self.name,
            )
            return False
        if not isinstance(self.job_variables.get("env", {}), dict):
            raise UsageError("""the job variable env is a map, as in --job 'env={"DATA": "/x"}'""")
        if not variable.get("default"):
            variable["default"] = _DEFAULT_ENV
            client.update_work_pool(self.name, WorkPoolUpdate(base_job_template=template))
            log.info(
                "the pool's job variable env now has a default, without which its workers would "
                "not pass their variables on"
            )
        return True


def store_addresses(recipe: str, pool_type: str) -> list[str]:
    """Those of the store and of the recipe's files. A store that jobs cannot reach is refused."""
    connection = Connection.from_environment()
    if not connection.uri.startswith(_REMOTE):
        if pool_type == "process":  # Its workers check that they see the same disk.
            return []
        raise UsageError(
            f"the jobs of a {pool_type} pool cannot reach a store on this machine's disk; "
            "set MLFLOW_TRACKING_URI to a server"
        )
    root = MlflowStore(connection).artifact_root(recipe)
    files = files_at(connection, root)
    if isinstance(files, LocalFiles) and not (pool_type == "process" and is_shared(files.root)):
        raise UsageError(
            f"this store would keep the checkpoints of {recipe} in {files.root.parent}, on the "
            "disk of whichever machine runs it, so no other machine could resume the run\n"
            "Set MLFLOW_TRACKING_URI to an MLflow server that serves artifacts. Or, before a "
            "recipe's first run, give it a bucket: "
            "mlflow experiments create -n NAME -l s3://BUCKET/NAME"
        )
    return [connection.uri, root]
