"""Jobs for a process of their own, where no earlier work has left memory to reuse."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil

from benchmarks.bench import savers, states
from benchmarks.bench.results import timed
from trainrelay import Checkpointer
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job


def apart(function, *arguments):
    return run_job(Job(function, *arguments), what="a job")


@contextmanager
def watched():
    """Gives the resident bytes `before`, and their `peak`."""
    process, done = psutil.Process(), threading.Event()
    seen = SimpleNamespace(before=process.memory_info().rss, peak=0)

    def watch():
        while not done.wait(0.002):
            seen.peak = max(seen.peak, process.memory_info().rss)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()
        seen.peak = max(seen.peak, process.memory_info().rss)


def saving(name, make, *arguments):
    objects = states.with_adamw(make(*arguments))
    save = savers.checkpointer(objects, name)
    with watched() as memory:
        save()
        save()
    return {"memory": memory.peak - memory.before, "state": states.size_of(objects), **save()}


def restoring(name, make, *arguments):
    """The optimizer's state is no extra: training needs it."""
    objects = states.with_adamw(make(*arguments), stepped=False)
    checkpointer, present = Checkpointer(name, objects), states.size_of(objects)
    with watched() as memory:
        seconds = timed(checkpointer.restore)
    needed = states.size_of(objects) - present
    return {"memory": memory.peak - memory.before - needed, "restored": seconds}
