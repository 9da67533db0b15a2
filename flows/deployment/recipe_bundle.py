"""How a recipe and its code reach a worker: as one file in MLflow, which the deployment names."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainrelay.checkpoint.protocol.history import read_by_digest
from trainrelay.disk import dirs
from trainrelay.errors import Damaged, UsageError
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.runs.lifecycle import FIRST_CONTACT_SECONDS
from trainrelay.runs.pinned import code
from trainrelay.secrets import public_url
from trainrelay.store.base import Files
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.runs import MlflowStore
from trainrelay.store.outage_retry import OutageRetry

_NAME, _DIGEST = "trainrelay.name", "trainrelay.digest"
_STORE, _HOME = "trainrelay.store", "trainrelay.home"


def upload(loaded: LoadedRecipe) -> dict[str, str]:
    """Store a recipe that has been checked. Returns the labels by which a worker finds it."""
    content = code.bundle(loaded)
    digest = hashlib.sha256(content).hexdigest()
    _files(loaded.recipe.name).put(_path(digest), content)
    store = Connection.from_environment()
    labels = {_NAME: loaded.recipe.name, _DIGEST: digest}
    return labels | ({_HOME: str(store.home)} if store.home else {_STORE: public_url(store.uri)})


def use_deployed_store(labels: Mapping[str, Any]) -> None:
    """Use the store that `deploy` used, unless this machine has its own address for it."""
    if _STORE in labels:
        os.environ.setdefault("MLFLOW_TRACKING_URI", labels[_STORE])
    elif _HOME in labels:
        if not Path(labels[_HOME]).is_dir():
            raise UsageError(
                f"this worker cannot see the embedded store in {labels[_HOME]}; "
                "set MLFLOW_TRACKING_URI to a server, and deploy again"
            )
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ["TRAINRELAY_HOME"] = labels[_HOME]


def download(labels: Mapping[str, Any], overrides: Sequence[str]) -> LoadedRecipe:
    if _DIGEST not in labels:
        raise UsageError("this deployment's runs are for `trainrelay serve` to start")
    digest = labels[_DIGEST]
    try:
        content = OutageRetry(FIRST_CONTACT_SECONDS)(
            lambda: read_by_digest(_files(labels[_NAME]), _path(digest), digest)
        )
    except Damaged as damage:
        raise Damaged(
            f"the deployed recipe cannot be read: {damage}. If this worker's MLflow is the one "
            "that it was deployed to, deploy it again"
        ) from None
    return code.unbundle(content, dirs.cache() / "deployments" / digest, overrides)


def _files(name: str) -> Files:
    return MlflowStore(Connection.from_environment()).ledger(name).files


def _path(digest: str) -> str:
    return f"deployments/{digest}.json"
