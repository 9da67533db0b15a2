"""The one reference that tasks and child processes are handed."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.history import MissingFile, read_by_digest
from trainrelay.errors import Damaged, Interrupted, Outage, Superseded, TrainrelayError
from trainrelay.process import child, events
from trainrelay.process.job import Job, Resources
from trainrelay.process.launch import run_job
from trainrelay.recipe.code import importer
from trainrelay.recipe.code.builder import Builder, enter_folders
from trainrelay.recipe.load import LoadedRecipe, Stage
from trainrelay.recipe.schema import Recipe
from trainrelay.runs.pinned import code, hub
from trainrelay.secrets import declare_secret
from trainrelay.store.base import Run
from trainrelay.store.outage_retry import OutageRetry, with_retry, without_retry
from trainrelay.store.status import mark_running, record_own_outcome

log = logging.getLogger(__name__)

R = TypeVar("R")

# The names of the values that a run stores once. VARIABLES is followed by a number.
PREPARED, SETTINGS, WARM_START, VARIABLES = "prepared", "settings", "warm_start", "variables."


@dataclass(frozen=True)
class RunOpened(events.Event):
    run: Run


class RunContext:
    """A run in its store, its recipe, and the attempt that this process has claimed, if any."""

    def __init__(self, run: Run, loaded: LoadedRecipe) -> None:
        self.outage_retry = OutageRetry(loaded.recipe.checkpoint.outage, child.heartbeat)
        self.run = with_retry(run, self.outage_retry)
        self.loaded = loaded
        self.attempt: int | None = None
        self.scanned_files: dict[str, str] = {}
        """The digests, by name, of the `export.files` that were found to hold no credential."""
        self.code_copy: code.CodeCopy | None = None
        """Where the run keeps the code in use. It is None until that code has been stored."""

    @property
    def recipe(self) -> Recipe:
        return self.loaded.recipe

    @property
    def code_digest(self) -> str:
        copy = self.code_copy
        return copy.digest if copy else code.digest_of(self.loaded.snapshot or {})

    def code_changed_since(self, checkpoint: Checkpoint) -> bool:
        """Whether the code in use differs from the code that trained `checkpoint`."""
        return code.attempt_digest(self.run, checkpoint.attempt) not in (None, self.code_digest)

    def claim(self) -> None:
        """Begin the run's next attempt, which supersedes all earlier ones."""
        self.attempt = records.claim(self.run, self.attempt)
        code.record_attempt_digest(self.run, self.attempt, self.code_digest)
        # The status names a process, and one that lost the race may have written it last.
        mark_running(self.run)

    def check_newest(self, run: Run | None = None) -> None:
        if self.attempt:
            records.check_newest(run or self.run, self.attempt)

    def announce(self) -> None:
        log.info("run %s of %s", self.run.run_id, self.recipe.name)
        events.emit(RunOpened(self.run))

    @contextmanager
    def tracked(self) -> Iterator[None]:
        """Mark the run as running, and record its outcome however the block ends."""
        self.announce()
        try:
            mark_running(self.run)
            yield
        except BaseException as error:
            is_external = isinstance(error, Interrupted | Outage | Superseded)
            if isinstance(error, TrainrelayError) and not is_external:
                # Files that a later attempt has deleted look like damage from here.
                with suppress(Outage):
                    self.check_newest(without_retry(self.run))
            record_own_outcome(self.run, error, self.check_newest)
            raise
        record_own_outcome(self.run, None, self.check_newest)

    def store_once(self, name: str, make: Callable[[], Any]) -> Any:
        """Store the JSON that `make` returns, unless `name` is taken. Returns the stored value."""
        if name not in self.run.info().records:
            content = json.dumps(make(), indent=1).encode()
            digest = hashlib.sha256(content).hexdigest()
            self.run.files.put(_path(name, digest), content)
            self.run.record(name, digest)
        return self.stored(name)

    def stored(self, name: str) -> Any:
        if (digest := self.run.info().records.get(name)) is None:
            return None
        try:
            return json.loads(read_by_digest(self.run.files, _path(name, digest), digest))
        except MissingFile as missing:
            raise Damaged(f"{missing}; is the run's artifact folder mounted?") from None

    def run_quiet_job(self, job: Job[R], what: str, resources: Resources | None = None) -> R:
        """Run a job that may be silent for long, and whose output is logged only for debugging."""
        hang_timeout = max(self.recipe.train.hang_timeout, 1800)
        return run_job(
            job,
            what=what,
            resources=resources,
            hang_timeout=hang_timeout,
            output_level=logging.DEBUG,
        )

    def set_up_child(self) -> None:
        """Move this child process to the recipe's folder, and use what the run has pinned."""
        enter_folders(self.loaded.folders)
        declare_secret(self.recipe.notify.variables)
        # What is installed here stays for good, so it is only for a process that ends with its job.
        if child.is_supervised() and not importer.is_installed():
            code.install_importer(self.run, self.code_copy, self.loaded)
            hub.pin_in(self.run.files)

    def builder(self, stage: Stage | None = None) -> Builder:
        """Set this child process up, and return a builder of `stage`, by default the last."""
        self.set_up_child()
        data = self.stored(PREPARED) if self.recipe.data.prepare else None
        return Builder(self.loaded, stage or self.loaded.stages[-1], data)


def verify_stored(run: Run) -> Iterator[str]:
    """The damage to what `store_once` has stored, and to the run's code."""
    yield from code.verify(run)
    for name, digest in run.info().records.items():
        try:
            if name in (PREPARED, SETTINGS, WARM_START) or name.startswith(VARIABLES):
                read_by_digest(run.files, _path(name, digest), digest)
        except Damaged as damage:
            yield str(damage)


def _path(name: str, digest: str) -> str:
    return f"{name.partition('.')[0]}/{digest}.json"
