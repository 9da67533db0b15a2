"""Hugging Face's streams on local Parquet shards, beside a plain DataLoader with four workers."""

import io
import itertools
import time
import warnings
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from datasets import load_dataset
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from benchmarks.bench.results import OURS, Result, Target, interleaved
from trainrelay.data.loading import SeededSamples
from trainrelay.data.training import DataPosition, TrainingData
from trainrelay.recipe.schema import Recipe

PEER, BATCH, WORKERS = "DataLoader", 32, 4
TARGETS = [Target(PEER, 0.9, at_least=True)]
EVEN = [8] * 8
UNEVEN = [14, 3, 9, 5, 12, 2, 11, 8]
"""The batches in each shard."""


def measure(scratch, quick):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    rounds = 1 if quick else 3
    for part in (_waiting_rows, _photos, _resume_times):
        yield from part(scratch, quick, rounds)


def _waiting_rows(scratch, quick, rounds):
    for what, batches in {"equal": EVEN, "unequal": UNEVEN}.items():
        sizes = [4 if quick else BATCH * each for each in batches]
        stream = _shards(scratch / what, sizes).map(_fetched, remove_columns="number")
        rates = _rates(stream, sum(sizes) // BATCH, time.perf_counter, rounds)
        yield Result(f"Rows that wait 5 ms, in 8 {what} shards", "steps a second", rates, TARGETS)


def _photos(scratch, quick, rounds):
    sizes = [4 if quick else 4 * BATCH] * 8
    stream = _shards(scratch / "photos", sizes, _photo()).map(_decoded, remove_columns="photo")
    rates = _rates(stream, sum(sizes) // BATCH, _processor_time, rounds)
    yield Result("JPEGs, decoded and resized", "steps a processor second", rates, TARGETS)


def _resume_times(scratch, quick, rounds):
    stream = _shards(scratch / "many", [40 if quick else 500] * 64)
    shuffled = stream.shuffle(seed=0, buffer_size=100)
    for what, each in {"from its state": stream, "shuffled, by replay": shuffled}.items():
        times = _resumes(each, 64 * (40 if quick else 500) // BATCH, rounds)
        targets = [Target("early", 1.25, "late")]
        yield Result(f"The first step after a resume, {what}", "ms", times, targets)


def _rates(stream, steps, clock, rounds):
    def plain():
        loader = DataLoader(stream, BATCH, num_workers=WORKERS, persistent_workers=True)
        while True:
            yield from loader

    def rate(start):
        """Of one epoch's worth of steps, once the workers have started."""
        batches = start()
        _skip(batches, WORKERS)
        started = clock()
        _skip(batches, steps)
        return steps / max(clock() - started, 1e-3)

    ours = partial(_steps, stream, DataPosition(), WORKERS)
    return interleaved({PEER: partial(rate, plain), OURS: partial(rate, ours)}, rounds, warm_up=0)


def _resumes(stream, steps, rounds):
    """Both positions are half way through the open shards: the epoch's first 16, and its last."""

    def resume(position):
        started = time.process_time()
        next(_steps(stream, position))
        return time.process_time() - started

    positions = [step.next_position for step in itertools.islice(_steps(stream), steps)]
    early, late = positions[steps // 8], positions[steps * 7 // 8]
    return interleaved({"early": partial(resume, early), "late": partial(resume, late)}, rounds)


def _steps(stream, start=None, workers=0):
    data = {"batch_size": BATCH, "workers": workers}
    recipe = Recipe(name="bench", model={"target": "any:model"}, data=data)
    samples = SeededSamples(stream, default_collate, 0, "load")
    return TrainingData(samples, None, recipe).steps(start or DataPosition())


def _skip(batches, count):
    for _ in itertools.islice(batches, count):
        pass


def _processor_time():
    """Of this process and its workers."""
    here = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in [here, *here.children()])


def _shards(folder, sizes, photo=None):
    folder.mkdir()
    files = [str(folder / f"{index}.parquet") for index in range(len(sizes))]
    for file, size in zip(files, sizes, strict=True):
        columns = {"number": range(size)} | ({"photo": [photo] * size} if photo else {})
        pq.write_table(pa.table(columns), file, row_group_size=100)
    return load_dataset("parquet", data_files=files, split="train", streaming=True)


def _photo():
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(pixels).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _fetched(row):
    time.sleep(0.005)  # As for a file that the row names, in an object store.
    return {"values": torch.full((64,), float(row["number"]))}


def _decoded(row):
    image = Image.open(io.BytesIO(row["photo"])).resize((224, 224))
    return {"image": torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255}
