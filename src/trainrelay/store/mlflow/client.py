"""The connection to MLflow, and the compare-and-set that everything else stands on.

A run's parameter can be written only once. A ledger is a run that is kept for that purpose alone,
in an experiment beside the user's, so that their list of runs holds only runs.
"""

import errno
import logging
import os
import posixpath
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException
from sqlalchemy import URL, make_url

from trainrelay.disk import dirs
from trainrelay.errors import Outage, TrainrelayError
from trainrelay.secrets import without_credentials
from trainrelay.store.base import LEDGER_TAG
from trainrelay.store.relocation.path_map import experiment_folder, is_home
from trainrelay.store.relocation.relocate import relocate

# How SQLAlchemy quotes the database's own error, which is all that a server passes on.
_FROM_DATABASE = re.compile(r"\((?:sqlite3|psycopg2?|pymysql|MySQLdb|pyodbc)\.[\w.]+\) (.+)")
_FROM_SYSTEM = re.compile(r"\[Errno -?\d+\] ([^:'\"\n]+)")
# MLflow gives the status of a server's error last, after three copies of the address.
_STATUS = re.compile(r"too many (\d{3}) error responses")
ELECTION = "trainrelay ledger of "
"""How the name begins of an experiment that only records which ledger was chosen."""
_LEDGERS = "{} (trainrelay ledger)"
_LEDGERS_TAGS = {
    "mlflow.note.content": "trainrelay's record of ids, promotions and rollbacks. Please keep it.",
}


@dataclass(frozen=True)
class Connection:
    uri: str
    home: Path | None = None
    """The folder of the embedded store. It is None for any other."""

    @staticmethod
    def from_environment() -> "Connection":
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            return Connection(_sqlite_uri(dirs.home() / dirs.DATABASE), dirs.home())
        if file := Connection(uri).file:
            # Child processes work in the recipe's folder, where a relative path means another file.
            file = file.resolve()
            uri = make_url(uri).set(database=str(file)).render_as_string()
            # The address that people export for `mlflow` names a home, and it stays one.
            if file.name == dirs.DATABASE and (file.parent == dirs.home() or is_home(file.parent)):
                return Connection(uri, file.parent)
        return Connection(uri)

    @property
    def file(self) -> Path | None:
        """The database, if it is SQLite."""
        name = make_url(self.uri).database if self.uri.startswith("sqlite:///") else None
        return Path(name) if name else None

    @property
    def is_empty(self) -> bool:
        """Whether this is an SQLite store that nothing has made yet."""
        return self.file is not None and not self.file.exists()

    @property
    def is_databricks(self) -> bool:
        return self.uri.partition("://")[0] == "databricks"

    def experiment_name(self, name: str) -> str:
        """On Databricks an experiment's name is a path, in a folder that exists."""
        if not self.is_databricks:
            return name
        return posixpath.join("/", os.environ.get("TRAINRELAY_DATABRICKS_FOLDER") or "Shared", name)

    def artifact_location(self, experiment: str) -> str | None:
        """Without an absolute path, a database's artifacts go under the current directory."""
        return experiment_folder(self.home, experiment).as_uri() if self.home else None

    @contextmanager
    def to(self, action: str) -> Iterator[MlflowClient]:
        """The client. Its errors cannot tell a missing thing from a fault, so all are outages."""
        handled = sys.exception()
        try:
            yield _client(self)
        except TrainrelayError:
            raise
        except Exception as error:
            cause = _root_cause(error, handled, self.file)
            message = f"cannot {action} (MLflow at {self.uri}): {cause}"
            raise Outage(without_credentials(message)) from error

    def record(self, run_id: str, key: str, value: str) -> str:
        """Write a parameter unless it has a value, and return the value that stands."""
        with self.to(f"write {key}") as client:
            try:
                client.log_param(run_id, key, value, synchronous=True)
            except MlflowException:
                stored = client.get_run(run_id).data.params.get(key)
                if stored is None:
                    raise
                return str(stored)
            return value

    def elect_ledger(self, experiment_id: str, owner: str) -> str:
        """The one run that holds `owner`'s write-once entries, however many ask for it at once.

        A tag can be overwritten, so it cannot decide a race. Experiment names are unique: whoever
        creates the one named for `owner` has chosen, and it is then deleted, out of the UI's way.
        """
        name = self.experiment_name(ELECTION + owner)
        with self.to("create a ledger") as client:
            place = _ledgers_beside(client, experiment_id)
            mine = client.create_run(place, run_name="trainrelay ledger").info.run_id
            client.set_terminated(mine)
            with ignore_codes("RESOURCE_ALREADY_EXISTS"):
                tags = {LEDGER_TAG: mine}
                made = client.create_experiment(name, self.artifact_location(name), tags)
                if not self.is_databricks:  # which frees the name of a deleted experiment
                    client.delete_experiment(made)
            election = client.get_experiment_by_name(name)
            assert election is not None
            chosen: str = election.tags[LEDGER_TAG]
            if chosen != mine:
                client.delete_run(mine)
            return chosen

    def entries(self, ledger: Run) -> dict[str, str]:
        """What a ledger holds. It is restored if someone has deleted it in the UI."""
        if ledger.info.lifecycle_stage == "deleted":
            with self.to("read a ledger") as client:
                experiment = client.get_experiment(ledger.info.experiment_id)
                if experiment.name.endswith(_LEDGERS.format("")):
                    _restore(client, experiment)
                client.restore_run(ledger.info.run_id)
        return dict(ledger.data.params)


def _ledgers_beside(client: MlflowClient, experiment_id: str) -> str:
    """The experiment for the ledgers of another. It keeps its files where that one does."""
    theirs = client.get_experiment(experiment_id)
    name = _LEDGERS.format(theirs.name[:450])
    # Databricks manages this place, and gives each experiment its own.
    is_managed = theirs.artifact_location.startswith("dbfs:/databricks/")
    place = None if is_managed else theirs.artifact_location
    with ignore_codes("RESOURCE_ALREADY_EXISTS"):
        client.create_experiment(name, place, _LEDGERS_TAGS)
    ours = client.get_experiment_by_name(name)
    assert ours is not None
    _restore(client, ours)
    return str(ours.experiment_id)


def _restore(client: MlflowClient, experiment: Experiment) -> None:
    if experiment.lifecycle_stage == "deleted":
        with ignore_codes("RESOURCE_DOES_NOT_EXIST"):  # another process has just restored it
            client.restore_experiment(experiment.experiment_id)


@contextmanager
def ignore_codes(*codes: str) -> Iterator[None]:
    """Ignore MLflow's errors with one of these codes."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in codes:
            raise


@cache
def _client(connection: Connection) -> MlflowClient:
    # By default one call blocks for minutes when the server is down. Waiting is trainrelay's job.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    for name in ("mlflow.store", "mlflow.tracking", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # This one prints the traceback of each error that it goes on to raise, such as a full disk.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    if connection.file and connection.is_empty:
        if connection.home:
            dirs.make_home(connection.home)
        connection.file.parent.mkdir(parents=True, exist_ok=True)
        # Two processes that initialise one SQLite store at once corrupt it.
        with FileLock(f"{connection.file}.lock"):
            if connection.is_empty:
                _create_database(connection.file)
    if connection.home:
        relocate(connection.home)
    embedded = connection.home and not os.environ.get("MLFLOW_TRACKING_URI")
    return MlflowClient(connection.uri, registry_uri=connection.uri if embedded else None)


def _sqlite_uri(file: Path) -> str:
    # Whether SQLAlchemy unquotes a path depends on its version, so it does the quoting too.
    return URL.create("sqlite", database=str(file)).render_as_string()


def _create_database(file: Path) -> None:
    """Build it under another name: a kill in MLflow's migrations leaves one that never opens."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    for abandoned in file.parent.glob(".mlflow-*.db*"):
        abandoned.unlink()
    partial = file.with_name(f".mlflow-{time.time_ns()}.db")
    store = SqlAlchemyStore(_sqlite_uri(partial), file.with_name("artifacts").as_uri())
    store.engine.dispose()
    partial.replace(file)


def _root_cause(error: BaseException, earlier: BaseException | None, database: Path | None) -> str:
    """The cause that MLflow and SQLAlchemy bury under their own words, in one line.

    `earlier` was being handled before the call, so it is no cause. `database` is a local store.
    """
    chain = list(_chain(error, earlier))
    for each in chain:
        if isinstance(each, OSError) and each.strerror:
            own_disk = database is None and each.errno in (errno.ENOSPC, errno.EDQUOT)
            return each.strerror + (" (on this machine)" if own_disk else "")
        if status := _STATUS.search(str(each)):
            return f"it answered with status {status[1]}"
    full = "No space left on device: " if database and dirs.is_full(database.parent) else ""
    for each in reversed(chain):
        if quoted := _FROM_DATABASE.search(str(each)) or _FROM_SYSTEM.search(str(each)):
            return full + quoted[1].strip()[:400]
    # A failed download gives its reason only after the address and a banner.
    text = str(error).rpartition(" #####\n")[2].strip() or type(error).__name__
    return full + text.splitlines()[0][:400]


def _chain(error: BaseException | None, end: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and error is not end and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
