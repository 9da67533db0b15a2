"""The usual size beside ten times as much."""

import itertools
import os
import time
import uuid
from functools import partial

from benchmarks.bench import memory, states
from benchmarks.bench.results import Result, Target, interleaved, part, timed
from benchmarks.bench.workloads import Images
from trainrelay import Checkpointer
from trainrelay.data.loading import SeededSamples
from trainrelay.data.training import DataPosition, TrainingData
from trainrelay.recipe.schema import Recipe
from trainrelay.store.lookup import default_store

# Ten times the work, and no growth at all, each with room for the machine's noise.
LINEAR, FLAT = 11, 1.1
_PHASES = {
    "blocked": ("blocked by a save", "ms"),
    "stored": ("a save until it is committed", "ms"),
    "restored": ("a restore", "ms"),
    "memory": ("extra memory for saving", "MB"),
    "restore memory": ("extra memory for restoring", "MB"),
}


def measure(_, quick):
    shrink, rounds = (50, 1) if quick else (1, 7)
    # With AdamW, a block is four tensors: three of its size, and a count of steps.
    sizes = {"307 MB": (25, 1_024_000 // shrink), "3 GB": (25, 10_240_000 // shrink)}
    yield from _states("State", sizes, rounds)
    sizes = {"1,000": (250 // shrink, 1000), "10,000": (2500 // shrink, 1000)}
    yield from _states("Tensors", sizes, rounds)
    yield from _checkpoints(100 // shrink, 1 if quick else 30)
    yield from _runs(100 // shrink, 1 if quick else 9)
    sizes = {"1 million": 10**6 // shrink, "10 million": 10**7 // shrink}
    contestants = {name: partial(memory.apart, last_batch, n) for name, n in sizes.items()}
    samples = interleaved(contestants, rounds, warm_up=0)
    yield _grown("Samples: a resume at an epoch's end", "ms", part(samples, "seconds"))
    yield _grown("Samples: memory for their order", "MB", part(samples, "memory"))


def last_batch(count):
    call = {"target": "unused:unused"}
    settings = {"name": "bench", "model": call, "data": {"train": call}, "train": {"epochs": 1}}
    data = TrainingData(SeededSamples(Images(count), list, 0, "load"), None, Recipe(**settings))
    with memory.watched() as seen:
        seconds = timed(next, data.steps(DataPosition(0, data.steps_per_epoch - 1)))
    return {"seconds": seconds, "memory": seen.peak - seen.before}


def _states(title, sizes, rounds):
    def both(*size):
        name = uuid.uuid4().hex
        saved = memory.apart(memory.saving, name, states.blocks, *size)
        restored = memory.apart(memory.restoring, name, states.blocks, *size)
        files = default_store().open(name, name).files
        for path in files.list("checkpoints"):
            files.delete(path)
        return saved | {"restored": restored["restored"], "restore memory": restored["memory"]}

    contestants = {name: partial(both, *size) for name, size in sizes.items()}
    samples = interleaved(contestants, rounds, warm_up=0)
    for key, (what, unit) in _PHASES.items():
        yield _grown(f"{title}: {what}", unit, part(samples, key))


def _checkpoints(count, rounds):
    objects, saves = states.with_adamw(states.blocks(10, 1000)), {}
    for kept in (count, 10 * count):
        saving = Checkpointer(str(kept), objects, keep={"every": 1}, monitor="loss")
        steps = itertools.count(saving.restore() + 1)

        def save(saving=saving, steps=steps):
            states.change(objects)
            started = time.perf_counter()
            saving.save(step := next(steps), {"loss": step % 7 / step})
            saving.wait()
            return time.perf_counter() - started

        for _ in range(kept):
            save()
        saves[f"{kept:,}"] = save
    yield _grown("Kept checkpoints: one more save", "ms", interleaved(saves, rounds), FLAT)
    restores = {
        f"{kept:,}": partial(timed, Checkpointer(str(kept), objects).restore)
        for kept in (count, 10 * count)
    }
    yield _grown("Kept checkpoints: a restore", "ms", interleaved(restores, min(rounds, 5)))


def _runs(count, rounds):
    stores = {}
    for runs in (count, 10 * count):
        os.environ["TRAINRELAY_HOME"] += f"-{runs}"
        store = stores[f"{runs:,}"] = default_store()
        for number in range(runs):
            store.open("bench", str(number))
    for what, call in {
        "opening a new one": lambda store: store.open("bench", uuid.uuid4().hex),
        "finding one": lambda store: store.search("1"),
        "listing all": lambda store: store.search(),
    }.items():
        contestants = {name: partial(timed, call, store) for name, store in stores.items()}
        yield _grown(f"Runs in a store: {what}", "ms", interleaved(contestants, rounds))


def _grown(title, unit, samples, bound=LINEAR):
    small, large = samples
    return Result(title, unit, samples, [Target(small, bound, large)])
