"""Sends curves to the store without ever making training wait for it."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from trainrelay.errors import Outage
from trainrelay.store.base import Point, Run
from trainrelay.store.outage_retry import without_retry

_FLUSH_SECONDS = 5


class MetricLogger:
    def __init__(self, run: Run, silent: bool = False) -> None:
        """All ranks but rank 0 are `silent`."""
        self._run, self._silent = without_retry(run), silent
        # A resume repeats steps, and MLflow would show both points.
        self._logged = {} if silent else run.logged()
        self._points: list[Point] = []
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._keep_flushing, name="trainrelay-curves", daemon=True).start()

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if not self._silent and step > self._logged.get(name, -1):
                self._points.append(Point(name, value, step, time.time()))

    def flush(self) -> None:
        with self._lock:
            if points := self._points[:]:
                self._run.log(points)
                del self._points[: len(points)]

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_FLUSH_SECONDS)
            with suppress(Outage):  # The points stay, and the next save reports the outage.
                self.flush()
