"""Makes a home that was moved, copied or restored work where it is now.

MLflow stores absolute paths and has no call to change them, so its database is edited directly.
Those paths also tell where the home was, so a home needs no marker.
"""

import json
import logging
import os
import shutil
from pathlib import Path
from sqlite3 import Connection

from trainrelay.disk.dirs import DATABASE
from trainrelay.disk.scratch import scratch_folder
from trainrelay.store.base import FOLDERS_TAG, LEDGER_TAG
from trainrelay.store.relocation import path_map
from trainrelay.store.relocation.deployments import move_deployments, open_database
from trainrelay.store.relocation.path_map import ExperimentRow, PathMap, local_path

log = logging.getLogger(__name__)

_ADDRESS_COLUMNS = {
    *("artifact_location", "artifact_uri", "source", "storage_location"),
    *("default_artifact_root", "trace_archival_location"),
}


def relocate(home: Path) -> None:
    """Point every path at `home`. Where they all do already, this only reads."""
    if not (os.access(home, os.W_OK) and os.access(home / DATABASE, os.W_OK)):
        return  # A backup on a read-only disk is read through `in_home`.
    with open_database(home / DATABASE) as database:
        if not path_map.find_old_homes(_experiments(database), home):
            return
        database.execute("BEGIN IMMEDIATE")
        # They are read again, because another command may have done it while this one waited.
        paths = path_map.map_paths(_experiments(database), home)
        if not paths.old_homes:
            return
        # Runs come before versions, whose folders usually lie inside theirs.
        queries = "SELECT artifact_uri FROM runs", "SELECT storage_location FROM model_versions"
        folders = [address for each in queries for (address,) in database.execute(each) if address]
        # The commit ends the move, so it comes last: after a kill, all of this is done again.
        for address in folders:
            _copy_if_left_behind(address, paths)
        move_deployments(paths)
        _rewrite(database, paths)
        database.execute("COMMIT")
    if folders:
        log.info("the home %s was at %s; its paths are now up to date", home, paths.old_homes[0])


def _copy_if_left_behind(address: str, paths: PathMap) -> None:
    """Release 0.1.0 went on writing to the original from a copy, and some runs lie outside both."""
    old, new = local_path(address), local_path(paths.address(address))
    if old and new and os.access(old, os.R_OK) and old.is_dir() and not new.exists():
        log.info("copying %s into the home", old)
        with scratch_folder("relocation", new.parent) as scratch:
            shutil.copytree(old, scratch / "copy")
            (scratch / "copy").rename(new)


def _experiments(database: Connection) -> list[ExperimentRow]:
    if "experiments" not in _tables(database):  # MLflow has yet to fill this file
        return []
    query = """
        SELECT name, artifact_location,
            experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key = ?)
        FROM experiments
    """
    return [ExperimentRow(*row) for row in database.execute(query, [LEDGER_TAG])]


def _rewrite(database: Connection, paths: PathMap) -> None:
    def folders(listed: str) -> str:
        return json.dumps([paths.recipe_folder(folder) for folder in json.loads(listed)])

    database.create_function("address", 1, paths.address)
    database.create_function("tag", 1, paths.tag)
    database.create_function("folders", 1, folders)
    # Columns are found by name, so that the tables of a later MLflow are covered too.
    for table in _tables(database):
        columns = database.execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()
        for (column,) in columns:
            if column in _ADDRESS_COLUMNS or (column == "value" and table.endswith("tags")):
                change = f"{column} = {'tag' if column == 'value' else 'address'}({column})"
                is_local = f"{column} LIKE '/%' OR {column} LIKE 'file:%'"
                database.execute(f'UPDATE "{table}" SET {change} WHERE {is_local}')
    database.execute("UPDATE tags SET value = folders(value) WHERE key = ?", [FOLDERS_TAG])


def _tables(database: Connection) -> list[str]:
    found = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    return [name for (name,) in found]
