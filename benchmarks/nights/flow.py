"""The process of one night's flow, and the kills and outages that strike it.

It does what `trainrelay run --skip-unchanged` does, without Prefect. A launcher, which has imported
everything and has a warm fork server, forks one such process for each command.
"""

import logging
import multiprocessing
import os
import shutil
import signal
import sqlite3
import tempfile
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from trainrelay.disk import dirs
from trainrelay.flows.notify.failures import FailureNotifier
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS, TaskSet
from trainrelay.process import fork_server
from trainrelay.recipe.load import load
from trainrelay.runs import report
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.status import RunOutcome
from trainrelay.unchanged.launch import SkippedNight, open_or_skip

RECIPE = Path(__file__).with_name("recipe.yaml")

_SHORT_OUTAGE_SECONDS = 1


@dataclass
class Ending:
    report: dict | None
    """What `--json` would print. None if the process was killed."""
    seconds: float = 0
    cpu_seconds: float = 0
    """Those of the flow and its jobs."""
    task_seconds: dict = field(default_factory=dict)


def warm_up():
    """Runs once in the launcher. It must not open the year's store, which no fork may inherit."""
    import apprise

    checkout = Path(__file__).parents[2]
    os.environ["PYTHONPATH"] = f"{checkout}:{os.getenv('PYTHONPATH', '')}".rstrip(":")
    fork_server.start()
    fork_server.fork("benchmarks.nights.preload", ())
    # MLflow imports much on first use. The year's store starts as a copy of this empty one.
    with tempfile.TemporaryDirectory() as folder:
        empty = Connection(f"sqlite:///{folder}/{dirs.DATABASE}")
        with empty.to("create the tables") as client:
            client.search_registered_models()
        shutil.copy(empty.file, dirs.make_home())
    apprise.Apprise().add(os.environ["INBOX"])


def launch(night, id, log, delay=None):
    """Runs in the launcher. With `delay`, the night's fault comes so many seconds into its task."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=[night, id, log, delay, theirs])
    (job_times := log.with_name("cpu-times")).write_text("")
    os.environ["NIGHTS_CPU_TIMES"] = str(job_times)
    started, used = time.monotonic(), sum(os.times()[2:4])
    process.start()
    theirs.close()
    try:
        ending = ours.recv()
    except EOFError:
        ending = Ending(None)
    ending.seconds = time.monotonic() - started
    process.join()
    jobs = list(map(float, job_times.read_text().split()))
    assert jobs or not ending.task_seconds, "the fork server has not imported preload.py"
    ending.cpu_seconds = sum(os.times()[2:4]) - used + sum(jobs)
    return ending


def _run(night, id, log, delay, pipe):
    logging.basicConfig(filename=log, level=logging.INFO, format=f"%(asctime)s {id} %(message)s")
    fault, task_seconds = threading.Timer(delay or 0, _strike, [night]), {}

    def timed(name, task):
        def call(*arguments):
            if delay is not None and name == night.task and not fault.ident:
                fault.start()
            started = time.monotonic()
            result = task(*arguments)
            task_seconds[name] = time.monotonic() - started
            if fault.ident:  # A task may be quicker than it was, and must not outrun its fault.
                fault.join()
            return result

        return call

    try:
        with FailureNotifier(id).watching() as notifier:
            loaded = load(RECIPE)
            notifier.use_recipe(loaded.recipe)
            if isinstance(opened := open_or_skip(loaded, id, skip_unchanged=True), SkippedNight):
                data = opened.as_json()
            else:
                run_pipeline(opened, TaskSet(*map(timed, TaskSet._fields, PLAIN_TASKS)))
                data = report.describe(opened.run)
    except Exception as error:
        logging.exception("the night has failed")
        data = report.empty_report() | RunOutcome.of(error)._asdict()
    pipe.send(Ending(data, task_seconds=task_seconds))
    os._exit(0)


def _strike(night):
    if night.kind == "kill":
        _kill(night.victim)
        return
    take_store_down(home := dirs.home())
    if night.kind == "short outage":
        time.sleep(_SHORT_OUTAGE_SECONDS)
        bring_store_back(home)


def _kill(victim):
    """Between two jobs there is none to kill, and the flow's process dies in its place."""
    keepers, jobs = psutil.Process(fork_server.start().pid).children(), []
    for keeper in keepers:
        with suppress(psutil.NoSuchProcess):
            jobs += keeper.children()
    for process in {"job": jobs, "flow": [], "all": [*jobs, *keepers]}[victim]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    if victim != "job" or not jobs:
        os.kill(os.getpid(), signal.SIGKILL)


def take_store_down(home):
    """As if its disk were gone: the database does not open, and the artifacts are not there."""
    database, away = home / dirs.DATABASE, home / "away"
    away.mkdir()
    (away / "link").symlink_to(away)
    (away / dirs.DATABASE).hardlink_to(database)
    # A write that is under way would lose its journal. The path must never be free either, or the
    # next process would make a new store there.
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        (away / "link").replace(database)
    (home / "artifacts").rename(away / "artifacts")


def bring_store_back(home):
    if (away := home / "away").exists():
        (away / "artifacts").rename(home / "artifacts")
        (away / dirs.DATABASE).replace(home / dirs.DATABASE)
        away.rmdir()
