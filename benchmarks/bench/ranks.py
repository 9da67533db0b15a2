"""What a rank of an FSDP run spends to start and to save, and rank 0 on a manifest of 64 ranks."""

import json
import os
import pickle
import resource
import signal
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import safetensors.torch
import torch
from torch import nn

from benchmarks.bench.results import Result, Target, interleaved, part, timed
from benchmarks.bench.workloads import Images, recipe
from tests.harness.servers import mlflow_server
from trainrelay.checkpoint import manager
from trainrelay.checkpoint.format import manifest
from trainrelay.checkpoint.save.snapshot import ShardPlacement, Snapshot
from trainrelay.distributed import dtensor
from trainrelay.errors import Interrupted, RecipeError
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.store.lookup import default_store
from trainrelay.training import launch

RANKS, STARTING_RANKS = 2, 4
_PHASES = {"blocked": "blocked by a save", "stored": "a save until committed", "read": "a restore"}


class Deep(nn.Sequential):
    """With AdamW and a width of 2,048, it is 302 MB for each of two ranks."""

    def __init__(self, width, depth=12):
        layers = (nn.Linear(width, width) for _ in range(depth))
        super().__init__(nn.Flatten(), nn.Linear(64, width), *layers, nn.Linear(width, 10))


class Stopwatch:
    """A hook. It times the second save and stops the run, and then times the restore."""

    def __init__(self, file):
        self.file = Path(file)

    def on_start(self, training):
        save, read_state = manager.CheckpointManager.save, manager.read_state

        def timed_save(saver, *arguments):
            blocked = timed(save, saver, *arguments)
            stored = blocked + timed(saver.wait)
            if training.step == 2:
                self.note(training, blocked=blocked, stored=stored)

        def timed_read(*arguments, **options):
            started = time.perf_counter()
            state = read_state(*arguments, **options)
            self.note(training, read=time.perf_counter() - started)
            return state

        manager.CheckpointManager.save, manager.read_state = timed_save, timed_read

    def after_step(self, training):
        if training.step == 2:
            signal.raise_signal(signal.SIGTERM)

    def note(self, training, **seconds):
        if training.rank == 0:
            self.file.write_text(json.dumps(json.loads(self.file.read_text()) | seconds))


def watched_deep(width, depth, whole):
    """With `whole` it reads a tensor's memory, and so is built with all its weights."""
    StartCost.before = psutil.Process().memory_info().rss, time.process_time()
    if whole:
        torch.zeros(1 << 20).numpy()
    return Deep(width, depth)


class StartCost:
    """A hook. It notes the most that a rank took to get its rows of the model, and ends the run."""

    before = (0, 0.0)

    def __init__(self, file):
        self.file = Path(file)

    def on_start(self, training):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        spent = torch.tensor([peak, time.process_time()]) - torch.tensor(self.before)
        torch.distributed.all_reduce(spent, torch.distributed.ReduceOp.MAX)
        if training.rank == 0:
            self.file.write_text(json.dumps({"peak": spent[0].item(), "seconds": spent[1].item()}))
            raise RecipeError("measured")


def measure_start(scratch, quick):
    """The peak is of resident memory, with the mapped pages of a file, and above that at import."""
    sizes, note = {"width": 256 if quick else 2048, "depth": 32}, scratch / "cost"
    weights = Deep(**sizes).state_dict()
    safetensors.torch.save_file(weights, scratch / "weights.safetensors")
    size = sum(each.nbytes for each in weights.values())
    del weights
    hooks = [{"target": f"{__name__}:StartCost", "args": {"file": str(note)}}]
    train = {"steps": 1, "device": "cpu", "strategy": "fsdp", "hooks": hooks}
    train |= {"processes": STARTING_RANKS, "local_loss": True}

    def start(whole, **sections):
        note.unlink(missing_ok=True)
        model = watched_deep, sizes | {"whole": whole}
        file = recipe(scratch, model, (Images, {"count": 64}), 4, train=train, **sections)
        context = lifecycle.open_run(default_store(), load(file), uuid.uuid4().hex)
        with suppress(RecipeError):
            launch.train_stage(context, context.loaded.stages[0])
        return json.loads(note.read_text())

    warm = {"warm_start": {"from": str(scratch / "weights.safetensors")}}
    for what, sections, bound in (("initial weights", {}, 0.5), ("a warm start", warm, 0.4)):
        contestants = {"trainrelay": partial(start, False, **sections)}
        contestants["built whole"] = partial(start, True, **sections)
        samples = interleaved(contestants, 1, warm_up=0)
        title = f"One of {STARTING_RANKS} ranks starts a model of {size / 1e6:.0f} MB from {what}"
        yield Result(f"{title}: peak", "MB", part(samples, "peak"), [Target("built whole", bound)])
        yield Result(f"{title}: CPU time", "s", part(samples, "seconds"))


def measure(scratch, quick):
    width, clock = 16 if quick else 2048, scratch / "clock"
    size = 12 * sum(each.numel() for each in Deep(width).parameters()) / RANKS
    hooks = [{"target": f"{__name__}:Stopwatch", "args": {"file": str(clock)}}]
    train = {"steps": 3, "device": "cpu", "processes": RANKS, "strategy": "fsdp", "hooks": hooks}
    model, data = (Deep, {"width": width}), (Images, {"count": 64})
    file = recipe(scratch, model, data, 4, train=train, checkpoint={"every": {"steps": 1}})

    def run(url):
        clock.write_text("{}")
        with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=url):
            context = lifecycle.open_run(default_store(), load(file), uuid.uuid4().hex)
            for _ in range(2):
                with suppress(Interrupted):
                    launch.train_stage(context, context.loaded.stages[0])
            for path in context.run.files.list(manifest.ROOT):
                context.run.files.delete(path)
        return {key: size / 1e6 / value for key, value in json.loads(clock.read_text()).items()}

    with mlflow_server(scratch / "server") as url:
        contestants = {"a folder": partial(run, ""), "through mlflow server": partial(run, url)}
        samples = interleaved(contestants, 1 if quick else 5, warm_up=0)
    for key, what in _PHASES.items():
        title = f"One of {RANKS} ranks with {size / 1e6:.0f} MB: {what}"
        yield Result(title, "MB a second", part(samples, key))
    contestants = {"rank 0": partial(_seal, *((2, 3) if quick else (64, 3 * 291)))}
    samples = interleaved(contestants, 1 if quick else 5, warm_up=0)
    yield Result("The manifest of 64 ranks: merging it", "ms", part(samples, "seconds"))
    yield Result("The manifest of 64 ranks: its size", "MB", part(samples, "bytes"))


def _seal(ranks, tensors):
    """A Llama of 7 billion parameters has 291 tensors, and AdamW two more for each."""
    names = [f"model/model.layers.{number}.self_attn.q_proj.weight" for number in range(tensors)]
    messages = []
    for rank in range(ranks):
        spread = dict.fromkeys(
            names, ShardPlacement(dtensor.ROWS, torch.Size([64 * ranks, 1]), 64 * rank)
        )
        held = dict.fromkeys(names, torch.zeros(64, 1))
        _, content = Snapshot({}, held, dict.fromkeys(names, "model"), {}, spread).pack(0)
        shards = [manifest.Shard("0" * 64, 1 << 26, "model", "0" * 32)] * 21
        messages.append(pickle.dumps((shards, content | {"own": {"tensors": {}}})))
    started = time.perf_counter()
    shards, content = manifest.merge_ranks(list(map(pickle.loads, messages)))
    text = manifest.encode(manifest.CheckpointInfo(1, 0, {}, None, None), shards, **content)
    manifest.decode(text, "")
    return {"seconds": time.perf_counter() - started, "bytes": len(text)}
