"""Holds the version that an endpoint serves, and replaces it when the alias moves."""

import gc
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from trainrelay.errors import Outage, TrainrelayError, headline
from trainrelay.serving.predictor import VersionPredictor
from trainrelay.serving.reference import ModelReference
from trainrelay.serving.trial import TrialRow, try_version

log = logging.getLogger(__name__)

_EXAMPLES = 8
_LONGEST_WAIT_SECONDS = 300


class AliasFollower:
    """A request reads `current` once and stays with that version, so a switch fails none."""

    def __init__(self, reference: ModelReference, poll_seconds: float) -> None:
        self._reference, self._poll_seconds = reference, poll_seconds
        self.examples: deque[TrialRow] = deque(maxlen=_EXAMPLES)
        """A row, or the tensors, of each of the last requests that were answered."""
        self._created = self._created_at(version := reference.resolve())
        self.current = reference.load(version)
        # There is no other version to keep, and a made-up row may be to blame.
        if problem := try_version(self.current, self.examples):
            log.warning("version %s fails on a made-up row: %s", self.current.version, problem)
        self._problem: str | None = None
        self._refused: int | None = None
        self._wait_seconds = self._retry_at = 0.0

    @contextmanager
    def following(self) -> Iterator[None]:
        stopped = threading.Event()

        def follow() -> None:
            while not stopped.wait(self._poll_seconds):
                self.poll()

        if isinstance(self._reference.target, str):
            # It is never joined, because a store that hangs must not delay the exit.
            threading.Thread(target=follow, name="follower", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def poll(self) -> None:
        """Whatever goes wrong, the current version stays. Each new problem is logged once."""
        try:
            version = self._reference.resolve()
            if version == self._refused and time.monotonic() < self._retry_at:
                return
            created = self._created_at(version)
            if (version, created) != (self.current.version, self._created):
                self._switch_to(version)
                self._created = created
            elif self._problem:
                log.info("the alias points to version %s again", version)
            self._problem = self._refused = None
        except Exception as error:
            problem = str(error) if isinstance(error, TrainrelayError) else headline(error)
            if problem != self._problem:
                log.warning("still serving version %s: %s", self.current.version, problem)
            self._problem = problem

    def _created_at(self, version: int) -> int:
        """A model that was deleted and made again gives its numbers out anew."""
        return int(self._reference.model.version(version).creation_timestamp)

    def _switch_to(self, version: int) -> None:
        try:
            self.current = self._load(version)
            log.info("now serving version %s of %s", version, self._reference.model.name)
        except TrainrelayError as error:
            # Its files or its packages may yet be mended, but loading it is costly.
            if not isinstance(error, Outage):
                earlier = self._wait_seconds if version == self._refused else self._poll_seconds
                self._wait_seconds = min(2 * earlier, _LONGEST_WAIT_SECONDS)
                self._refused, self._retry_at = version, time.monotonic() + self._wait_seconds
            raise
        finally:
            gc.collect()  # a processor's module is a cycle, which may hold much

    def _load(self, version: int) -> VersionPredictor:
        predictor = self._reference.load(version)
        if problem := try_version(predictor, self.examples):
            name = self._reference.model.name
            raise TrainrelayError(f"version {version} of {name} fails its trial: {problem}")
        return predictor
