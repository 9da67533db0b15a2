"""How long a run has taken, without the time between one process's end and the next one's start."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainrelay.errors import Outage
from trainrelay.store.base import Run, RunInfo
from trainrelay.store.outage_retry import without_retry

_TAG = "trainrelay.duration"


@contextmanager
def counting_time(run: Run) -> Iterator[None]:
    before, since = seconds_taken(run.info(), is_running=False), time.time()
    run.set_tags({_TAG: (mine := json.dumps({"seconds": before, "since": since}))})
    try:
        yield
    finally:
        run, total = without_retry(run), round(before + time.time() - since, 1)
        with suppress(Outage):
            if run.info().tags.get(_TAG) == mine:  # or another process has taken the run over
                run.set_tags({_TAG: json.dumps({"seconds": total, "since": None})})


def seconds_taken(info: RunInfo, is_running: bool) -> float:
    """A process that was killed counts up to the last point that it added to a curve."""
    if _TAG in info.tags:
        counted, end = json.loads(info.tags[_TAG]), info.logged_at
    else:
        counted, end = {"seconds": 0, "since": info.started}, max(info.logged_at, info.ended_at)
    since = counted["since"]
    uncounted = max(0, (time.time() if is_running else end) - since) if since else 0
    return float(round(counted["seconds"] + uncounted, 1))
