"""The paths in MLflow's SQLite tables."""

import json
from sqlite3 import Connection

from trainrelay.store.base import FOLDERS_TAG, LEDGER_TAG
from trainrelay.store.relocation.path_map import ExperimentRow, PathMap

_ADDRESS_COLUMNS = {
    *("artifact_location", "artifact_uri", "source", "storage_location"),
    *("default_artifact_root", "trace_archival_location"),
}


def experiments(database: Connection) -> list[ExperimentRow]:
    if "experiments" not in _tables(database):  # MLflow has yet to fill this file
        return []
    query = """
        SELECT experiment_id, name, artifact_location,
            experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key = ?)
        FROM experiments
    """
    return [ExperimentRow(*row) for row in database.execute(query, [LEDGER_TAG])]


def artifact_folders(database: Connection) -> list[str]:
    """Those of the runs, and then those of the versions, which usually lie inside."""
    queries = "SELECT artifact_uri FROM runs", "SELECT storage_location FROM model_versions"
    return [address for query in queries for (address,) in database.execute(query) if address]


def rewrite(database: Connection, paths: PathMap) -> None:
    def folders(listed: str) -> str:
        return json.dumps([paths.recipe_folder(folder) for folder in json.loads(listed)])

    def update(table: str, column: str, function: str) -> None:
        is_local = f"{column} LIKE '/%' OR {column} LIKE 'file:%'"
        database.execute(f'UPDATE "{table}" SET {column} = {function}({column}) WHERE {is_local}')

    database.create_function("address", 1, paths.address)
    database.create_function("tag", 1, paths.tag)
    database.create_function("folders", 1, folders)
    # Columns are found by name, so that the tables of a later MLflow are covered too.
    for table in _tables(database):
        columns = database.execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()
        for (column,) in columns:
            if column in _ADDRESS_COLUMNS:
                update(table, column, "address")
            elif column == "value" and table.endswith("tags"):
                update(table, column, "tag")
    database.execute("UPDATE tags SET value = folders(value) WHERE key = ?", [FOLDERS_TAG])


def _tables(database: Connection) -> list[str]:
    found = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    return [name for (name,) in found]
