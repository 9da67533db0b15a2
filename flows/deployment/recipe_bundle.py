"""How a recipe and its code reach a worker: as one file in MLflow, which the deployment names."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainrelay.checkpoint.protocol.history import read_by_digest
from trainrelay.disk import dirs
from trainrelay.errors import Damaged, UsageError
from trainrelay.recipe.load import LoadedRecipe, load_stored
from trainrelay.runs.lifecycle import FIRST_CONTACT_SECONDS
from trainrelay.secrets import public_url
from trainrelay.store.base import Files
from trainrelay.store.local_files import write_durably
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.runs import MlflowStore
from trainrelay.store.outage_retry import OutageRetry

_NAME, _DIGEST = "trainrelay.name", "trainrelay.digest"
_STORE, _HOME = "trainrelay.store", "trainrelay.home"
_PATH = "deployments/{}.json"


def upload(loaded: LoadedRecipe) -> dict[str, str]:
    """Store a recipe that has been checked. Returns the labels by which a worker finds it."""
    assert loaded.snapshot is not None
    fields = {
        "recipe": loaded.yaml().decode(),
        "label": Path(loaded.label).name,
        "folders": list(map(str, loaded.folders)),
        # Latin-1 carries any bytes through JSON, whatever encoding a source file declares.
        "code": {name: content.decode("latin-1") for name, content in loaded.snapshot.items()},
    }
    content = json.dumps(fields, sort_keys=True).encode()
    digest = hashlib.sha256(content).hexdigest()
    _files(loaded.recipe.name).put(_PATH.format(digest), content)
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
            lambda: read_by_digest(_files(labels[_NAME]), _PATH.format(digest), digest)
        )
    except Damaged as damage:
        raise Damaged(
            f"the deployed recipe cannot be read: {damage}. If this worker's MLflow is the one "
            "that it was deployed to, deploy it again"
        ) from None
    fields, folder = json.loads(content), dirs.cache() / "deployments" / digest
    for name, text in fields["code"].items():
        write_durably(folder / name, text.encode("latin-1"))
    # The recipe's own folders win if this machine has them.
    folders = [*map(Path, fields["folders"]), folder]
    return load_stored(fields["recipe"].encode(), overrides, folders, fields["label"])


def _files(name: str) -> Files:
    return MlflowStore(Connection.from_environment()).ledger(name).files
