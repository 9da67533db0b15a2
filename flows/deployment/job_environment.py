"""Gives a container the worker's variables, which Prefect's Docker and Kubernetes workers do not.

The deployment holds `{{ $NAME }}`, and the worker puts the value there as it builds the job. For a
variable that it lacks it puts an empty text, which would hide the value in the job's image or in a
secret of the cluster. So each travels under a prefix, and the flow gives it its name back.
"""

import logging
import os
from collections.abc import Iterable
from urllib.parse import urlsplit

from trainrelay.recipe.environment import variables_in
from trainrelay.recipe.load import LoadedRecipe

log = logging.getLogger(__name__)

_PREFIX = "TRAINRELAY_WORKER_"
_ALWAYS = "MLFLOW_TRACKING_URI MLFLOW_REGISTRY_URI HF_TOKEN HF_ENDPOINT"
_SERVER = (
    "MLFLOW_TRACKING_USERNAME MLFLOW_TRACKING_PASSWORD MLFLOW_TRACKING_TOKEN MLFLOW_WORKSPACE "
    "MLFLOW_TRACKING_INSECURE_TLS"
)
_AZURE = (
    "AZURE_STORAGE_CONNECTION_STRING AZURE_STORAGE_ACCESS_KEY AZURE_TENANT_ID AZURE_CLIENT_ID "
    "AZURE_CLIENT_SECRET"
)
# None of these names a file, since a file of the worker's is not in the container.
_BY_SCHEME = {
    "http": _SERVER,
    "https": _SERVER,
    "databricks": "DATABRICKS_HOST DATABRICKS_TOKEN DATABRICKS_CLIENT_ID DATABRICKS_CLIENT_SECRET "
    "TRAINRELAY_DATABRICKS_FOLDER",
    "postgresql": "PGUSER PGPASSWORD PGSSLMODE",
    "s3": "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_DEFAULT_REGION "
    "AWS_ENDPOINT_URL MLFLOW_S3_ENDPOINT_URL MLFLOW_S3_IGNORE_TLS MLFLOW_S3_UPLOAD_EXTRA_ARGS",
    "wasbs": _AZURE,
    "abfss": _AZURE,
}
# The worker's first would spoil or override the login of a job that has the second of its own.
_YIELDS_TO = {
    "AWS_SESSION_TOKEN": "AWS_SECRET_ACCESS_KEY",
    "MLFLOW_TRACKING_PASSWORD": "MLFLOW_TRACKING_TOKEN",
}


def references(loaded: LoadedRecipe, store_addresses: Iterable[str]) -> dict[str, str]:
    """The entries of the job variable `env` for what the recipe and the store may read."""
    schemes = [(urlsplit(each).scheme or each).partition("+")[0] for each in store_addresses]
    for_store = " ".join([_ALWAYS, *(_BY_SCHEME.get(each, "") for each in schemes)]).split()
    names = [*variables_in(repr(loaded.written)), *for_store]
    return {_PREFIX + name: _reference(name) for name in names}


def adopt() -> None:
    """In the job: set the variables that the worker has passed on, unless the job has its own."""
    passed = {key: os.environ.pop(key) for key in list(os.environ) if key.startswith(_PREFIX)}
    values = {key.removeprefix(_PREFIX): value for key, value in passed.items() if value}
    if any(value == _reference(name) for name, value in values.items()):
        log.warning(
            "the worker has passed on none of its variables, because the pool's job variable env "
            "has lost its default; deploy the recipe again"
        )
        return
    own = set(os.environ)
    for name, value in values.items():
        if name not in own and _YIELDS_TO.get(name) not in own:
            os.environ[name] = value


def _reference(name: str) -> str:
    return f"{{{{ ${name} }}}}"
