"""The deployments to work pools that a home's own Prefect database holds.

Their labels name the home, and by its digest the stored recipe, which names the project's folder.
"""

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlalchemy import make_url

from trainrelay.store.local_files import write_durably
from trainrelay.store.relocation.path_map import PathMap

_HOME, _STORE, _DIGEST = "trainrelay.home", "trainrelay.store", "trainrelay.digest"


def open_database(file: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(file, timeout=60, isolation_level=None))


def move_deployments(paths: PathMap) -> None:
    """The server reads its database at each request, so it may be running."""
    folder = paths.home / "prefect"
    # Until it is marked as migrated, the database may lack its tables, and has no deployment.
    if not ((folder / "migrated").exists() and (folder / "prefect.db").exists()):
        return
    with open_database(folder / "prefect.db") as database:
        database.execute("BEGIN IMMEDIATE")
        query = "SELECT id, labels FROM deployment WHERE instr(labels, ?)"
        for id, text in database.execute(query, [_DIGEST]).fetchall():
            if _home_of(labels := json.loads(text)) in paths.old_homes:
                labels.pop(_STORE, None)
                labels |= {_HOME: str(paths.home), _DIGEST: _move_recipe(labels[_DIGEST], paths)}
                change = "UPDATE deployment SET labels = ? WHERE id = ?"
                database.execute(change, [json.dumps(labels), id])
        database.execute("COMMIT")


def _home_of(labels: dict[str, Any]) -> Path:
    """Release 0.1.0 took a home that MLFLOW_TRACKING_URI named for any other database."""
    if labels.get(_STORE, "").startswith("sqlite:///"):
        return Path(make_url(labels[_STORE]).database or "").parent
    return Path(labels.get(_HOME, ""))


def _move_recipe(digest: str, paths: PathMap) -> str:
    """Returns the new digest. The worker reports a file that is missing or damaged."""
    for file in paths.home.glob("artifacts/*/*/artifacts/deployments/*.json"):
        if file.stem == digest == hashlib.sha256(content := file.read_bytes()).hexdigest():
            bundle = json.loads(content)
            bundle["folders"] = list(map(paths.recipe_folder, bundle["folders"]))
            content = json.dumps(bundle, sort_keys=True).encode()
            moved = hashlib.sha256(content).hexdigest()
            write_durably(file.with_stem(moved), content)
            return moved
    return digest
