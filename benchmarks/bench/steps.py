"""The built-in loop's speed, and what the default cadence adds to a run."""

import uuid
from functools import partial

import torch

from benchmarks.bench import savers
from benchmarks.bench.memory import apart
from benchmarks.bench.results import OURS, Result, Target, part
from benchmarks.bench.turns import race
from benchmarks.bench.workloads import Images, bare_loop, cnn_in_turns, recipe, resnet_in_turns
from trainrelay.recipe.load import load
from trainrelay.recipe.schema import CheckpointConfig
from trainrelay.runs import lifecycle
from trainrelay.store.lookup import default_store
from trainrelay.training import launch

NO_SAVES = "checkpoint.every={steps: 1000000000}"
TURN = 25
"""The small CNN's steps in one turn."""


def measure(scratch, quick):
    steps = 2 * TURN if quick else 1500
    contestants = {
        "bare loop": partial(apart, bare, steps),
        OURS: partial(train, _small_recipe(scratch, steps), NO_SAVES),
        "Lightning": partial(apart, lightning, steps),
    }
    seconds = part(_races(contestants, steps // TURN, 1 if quick else 7), "seconds")
    samples = {name: [(steps - TURN) / each for each in seconds[name]] for name in seconds}
    targets = [Target("bare loop", 0.97, at_least=True), Target("Lightning", 1, at_least=True)]
    yield Result("A small CNN with no saves", "steps a second", samples, targets, True)


def measure_cadence(scratch, quick):
    steps = 2 * TURN if quick else 1500
    file = _small_recipe(scratch, steps)
    yield from _cadence("a small CNN", file, steps // TURN, 1 if quick else 7)

    # At its full width, it would save about once a minute.
    steps, turn = 6 if quick else 450, 3
    model = resnet_in_turns, {"turn": turn, "width": 2 if quick else 32}
    data = Images, {"count": 1024, "shape": [3, 32, 32]}
    file = recipe(scratch, model, data, 8, train={"steps": steps, "device": "cpu"})
    yield from _cadence("ResNet-50 at half its width", file, steps // turn, 1 if quick else 5)


def train(file, cadence, pipe):
    """What the flow's training task does. Returns the count of its saves."""
    source, saves = load(file, [cadence, f"model.args.pipe={pipe}"]), []
    context = lifecycle.open_run(default_store(), source, uuid.uuid4().hex)
    launch.train_stage(context, context.loaded.stages[0], saves.append)
    return len(saves)


def bare(steps, pipe):
    bare_loop(cnn_in_turns(TURN, pipe), Images(64 * steps), steps)


def lightning(steps, pipe):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.loggers import MLFlowLogger

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = cnn_in_turns(TURN, pipe)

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
    model, data = (cnn_in_turns, {"turn": TURN}), (Images, {"count": 64 * steps})
    return recipe(scratch, model, data, train={"steps": steps, "device": "cpu"})


def _races(contestants, turns, rounds):
    races = [race(contestants, turns) for _ in range(rounds)]
    return {name: [each[name] for each in races] for name in contestants}


def _cadence(what, file, turns, rounds):
    # The cadence's clock runs on in the other's turns, so half the share saves at the same steps.
    halved = f"checkpoint.every={{overhead: {CheckpointConfig().every.overhead / 2}}}"
    last, default = "only the last save", "default cadence"
    contestants = {last: partial(train, file, NO_SAVES), default: partial(train, file, halved)}
    samples = _races(contestants, turns, rounds)
    yield Result(f"Training {what}", "s", part(samples, "seconds"), [Target(last, 1.03, default)])
    yield Result(f"Training {what}", "saves", part(samples, "result"))
