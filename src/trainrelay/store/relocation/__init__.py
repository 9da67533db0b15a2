"""Makes a home that was moved, copied or restored work where it is now.

MLflow stores absolute paths and has no call to change them, so its database is edited directly.
Those paths also tell where the home was, so a home needs no marker.
"""

import logging
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from trainrelay.disk.dirs import DATABASE
from trainrelay.disk.scratch import scratch_folder
from trainrelay.store.relocation import mlflow_tables
from trainrelay.store.relocation.deployments import move_deployments
from trainrelay.store.relocation.path_map import PathMap, find_old_homes, local_path, map_paths

log = logging.getLogger(__name__)

_LOCK_SECONDS = 60


def relocate(home: Path) -> None:
    """Point every path at `home`. Where they all do already, this only reads."""
    if not (os.access(home, os.W_OK) and os.access(home / DATABASE, os.W_OK)):
        return  # A backup on a read-only disk is read through `in_home`.
    connection = sqlite3.connect(home / DATABASE, timeout=_LOCK_SECONDS, isolation_level=None)
    with closing(connection) as database:
        if not find_old_homes(mlflow_tables.experiments(database), home):
            return
        database.execute("BEGIN IMMEDIATE")
        # They are read again, because another command may have done it while this one waited.
        paths = map_paths(mlflow_tables.experiments(database), home)
        if not paths.old_homes:
            return
        # The commit ends the move, so it comes last: after a kill, all of this is done again.
        for address in (folders := mlflow_tables.artifact_folders(database)):
            _copy_if_left_behind(address, paths)
        move_deployments(paths)
        mlflow_tables.rewrite(database, paths)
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
