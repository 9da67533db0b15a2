"""The protocols that a store implements. Any of their methods may raise `Outage`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from trainrelay.errors import TrainrelayError, UsageError

Parts = list[bytes | memoryview]
"""One file's content, in pieces that need not be joined in memory."""
Content = bytes | Parts | Path


class Point(NamedTuple):
    """One value on a curve."""

    name: str
    value: float
    step: int
    time: float


@dataclass(frozen=True)
class RunInfo:
    run_id: str
    name: str
    started: float
    records: Mapping[str, str]
    """Each is written once, and never changed."""
    tags: Mapping[str, str]
    logged_at: float = 0.0
    """When a curve last got a point, or 0."""
    ended_at: float = 0.0
    """When its status last said that it had ended, or 0 if that is not known."""


class DataInput(NamedTuple):
    """A data set that a run has read."""

    key: str
    """Its key in the recipe's `data` section."""
    target: str
    digest: str
    rows: int | None


class DeleteRefused(TrainrelayError):
    """The store answers, and does not remove a file. Waiting would not help."""

    kind = "store"


class Files(Protocol):
    def put(self, path: str, content: Content) -> None:
        """Store a file durably. It appears whole or not at all."""

    def get(self, path: str) -> bytes | None:
        """The file's content, or None if a listing that succeeded shows that it is absent."""

    def local(self, path: str) -> Path:
        """The file on this machine: itself, or a fresh download in the cache."""

    def cached(self, path: str) -> Path | None:
        """As `local`, but None where that would take a download."""

    def keep_copy(self, path: str, file: Path) -> None:
        """Let `cached` find a copy of `file`, which is what the store holds at `path`."""

    def address(self, path: str) -> str:
        """The file's URI, as `mlflow artifacts download -u` takes it."""

    def list(self, folder: str) -> list[str]:
        """The paths of all files below `folder`."""

    def sizes(self, folder: str) -> dict[str, int]:
        """As `list`, with each file's size in bytes."""

    def delete(self, path: str) -> None:
        """Remove a file, if it is there. It may raise `DeleteRefused`, or be refused silently."""


class Run(Protocol):
    """One run's files and facts. It can be pickled, to reach a child process."""

    @property
    def run_id(self) -> str: ...

    @property
    def files(self) -> Files: ...

    def info(self) -> RunInfo: ...

    def record(self, key: str, value: str) -> str:
        """Write `value` unless `key` has one already, and return the value that stands."""

    def set_parameters(self, parameters: Mapping[str, str]) -> None:
        """Show settings beside the run. Those that are there already keep their value."""

    def set_tags(self, tags: Mapping[str, str]) -> None: ...

    def log(self, points: Sequence[Point]) -> None: ...

    def logged(self) -> Mapping[str, int]:
        """The last step of each curve."""

    def set_inputs(self, inputs: Sequence[DataInput]) -> None:
        """Show data sets beside the run, in addition to those that are there already."""

    def set_status(self, status: str) -> None:
        """Show the run's status on the store's own pages."""


class Store(Protocol):
    def open(self, name: str, id: str) -> Run:
        """The run that `id` is bound to under `name`. The first caller creates it."""

    def run(self, info: RunInfo) -> Run: ...

    def search(self, reference: str | None = None) -> list[RunInfo]:
        """All runs, newest first, or those whose run id, `--id` or else name is `reference`."""


ID_TAG = "trainrelay.id"
FOLDERS_TAG = "trainrelay.folders"
"""The folders of a run's recipe, as a JSON list."""
LEDGER_TAG = "trainrelay.ledger"
NAME_TAG = "mlflow.runName"
FLOW_RUN_URL_TAG = "trainrelay.flow_run_url"
FLOW_RUN_NAMES_TAG = "trainrelay.flow_run_names"
"""What Prefect's pages call the latest flow runs of a run, one name on each line."""


def display_name(info: RunInfo) -> str:
    """What MLflow's pages call the run."""
    return info.tags.get(NAME_TAG) or info.tags.get(ID_TAG) or info.run_id


def check_label(what: str, text: str) -> None:
    if not (isinstance(text, str) and text.strip() and len(text) <= 200 and text.isprintable()):
        raise UsageError(f"{what} is 1 to 200 printable characters, not {text!r:.220}")


def key_of(text: str) -> str:
    """A stand-in for a user's text that is safe in any query, key or path."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
