"""The built-in loop's speed, and what the default cadence adds to a run."""

import logging
import sys
import uuid
from functools import partial
from logging.handlers import BufferingHandler

import torch

from benchmarks.bench import savers
from benchmarks.bench.memory import apart
from benchmarks.bench.results import OURS, Result, Target, interleaved, part, timed
from benchmarks.bench.states import ResNet50
from benchmarks.bench.workloads import Clocked, Images, bare_loop, recipe
from trainrelay.checkpoint import saver
from trainrelay.recipe.load import load
from trainrelay.runs import opening
from trainrelay.store.find import default_store
from trainrelay.training import launch

NO_SAVES = "checkpoint.every={steps: 1000000000}"


def measure(scratch, quick):
    steps, clock = 30 if quick else 1500, scratch / "clock"
    file = _small_recipe(scratch, steps)

    def rate(train, *arguments):
        clock.unlink(missing_ok=True)
        train(*arguments)
        return float(clock.read_text())

    contestants = {
        "bare loop": partial(rate, apart, bare, steps, clock),
        OURS: partial(rate, train, file, NO_SAVES),
        "Lightning": partial(rate, apart, lightning, steps, clock),
    }
    samples = interleaved(contestants, 1 if quick else 11, warm_up=0)
    targets = [Target("bare loop", 0.97, at_least=True), Target("Lightning", 1, at_least=True)]
    yield Result("A small CNN with no saves", "steps a second", samples, targets, True)


def measure_cadence(scratch, quick):
    file = _small_recipe(scratch, 30 if quick else 1500)
    yield from _cadence("a small CNN", file, 1 if quick else 11)

    # At its full width, it would save about once a minute.
    model = ResNet50, {"width": 2 if quick else 32}
    data = Images, {"count": 1024, "shape": [3, 32, 32]}
    file = recipe(scratch, model, data, 8, train={"steps": 3 if quick else 450, "device": "cpu"})
    yield from _cadence("ResNet-50 at half its width", file, 1 if quick else 5)


def train(file, *overrides):
    """What the flow's training task does. Returns its seconds."""
    context = opening.open_run(default_store(), load(file, overrides), uuid.uuid4().hex)
    return timed(launch.train_stage, context, context.source.stages[0])


def bare(steps, clock):
    bare_loop(Clocked(steps, clock), Images(64 * steps), steps)


def lightning(steps, clock):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.loggers import MLFlowLogger

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Clocked(steps, clock)

        def training_step(self, batch):
            loss = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    store, options = default_store(), savers.quiet_lightning()
    run_id = store.open("peer", uuid.uuid4().hex).run_id
    logger = MLFlowLogger(tracking_uri=store.connection.uri, run_id=run_id)
    loader = torch.utils.data.DataLoader(Images(64 * steps), 64, shuffle=True)
    Trainer(max_steps=steps, logger=logger, **options).fit(Module(), loader)


def _small_recipe(scratch, steps):
    model = Clocked, {"steps": steps, "file": str(scratch / "clock")}
    data = Images, {"count": 64 * steps}
    return recipe(scratch, model, data, train={"steps": steps, "device": "cpu"})


def _cadence(what, file, rounds):
    def run(*overrides):
        log, heard = logging.getLogger(saver.__name__), BufferingHandler(sys.maxsize)
        log.setLevel(logging.DEBUG)
        log.addHandler(heard)
        seconds = train(file, *overrides)
        log.removeHandler(heard)
        return {"seconds": seconds, "saves": sum(hasattr(each, "saved") for each in heard.buffer)}

    last, default = "only the last save", "default cadence"
    samples = interleaved({last: partial(run, NO_SAVES), default: run}, rounds, warm_up=0)
    yield Result(f"Training {what}", "s", part(samples, "seconds"), [Target(last, 1.03, default)])
    yield Result(f"Training {what}", "saves", part(samples, "saves"))
