"""A user's file, with one of each kind of part that the tests train with."""

import gc
import itertools
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import IterableDataset, WeightedRandomSampler

from trainrelay.errors import DataError
from trainrelay.model_zoo.objectives import Classification
from trainrelay.process import events
from trainrelay.training.callbacks import loggers
from trainrelay.training.callbacks.loggers import LossLogger


class Kill:
    """Attempt N dies one step after `steps[N - 1]`, once that step's checkpoint is committed."""

    def __init__(self, steps):
        self.steps, self.step, self.saved = steps, None, threading.Event()

    def on_start(self, training):
        if training.attempt <= len(self.steps):
            self.step = self.steps[training.attempt - 1]
            events.subscribe(events.CheckpointSaved, self.on_save)
        if self.step == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_save(self, saved):
        if saved.step == self.step:
            self.saved.set()

    def after_step(self, training):
        if training.step - 1 == self.step:
            self.saved.wait(120)
            os.kill(os.getpid(), signal.SIGKILL)


class Plain(nn.Module):
    """With no randomness, so that a hand-written loop can follow it."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh())


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(6, 9, 3), nn.BatchNorm2d(9), nn.Dropout(0.1))
        self.head = nn.Linear(9, 3)

    def forward(self, x):
        if self.training:
            assert x.is_contiguous(memory_format=torch.channels_last)
            assert self.body[0].weight.is_contiguous(memory_format=torch.channels_last)
        return self.head(self.body(self.stem(x)).mean((2, 3)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(7, 5), nn.Dropout(0.1)
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.dropout(self.embedding(tokens)).mean(1))


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))


def two_groups(model, lr):
    groups = [
        {"params": model.head.parameters()},
        {"params": model.body.parameters(), "lr": lr / 4},
    ]
    return torch.optim.SGD(groups, lr=lr, momentum=0.9)


def head_only(model, lr):
    return torch.optim.SGD(model.head.parameters(), lr=lr)


def images(count):
    pixels = torch.randn(count, 3, 7, 7)
    return torch.utils.data.TensorDataset(pixels, pixels.mean((2, 3)).argmax(1))


def sentences(count, longest=6):
    rows = [torch.randint(1, 7, (random.randint(2, longest),)) for _ in range(count)]
    return [(row, row[0]) for row in rows]


def pad(samples):
    """Like a masked language model's, it draws numbers of its own."""
    tokens = nn.utils.rnn.pad_sequence([row for row, _ in samples], batch_first=True)
    labels = torch.stack([label for _, label in samples])
    return {"tokens": tokens * (torch.rand(tokens.shape) > 0.1), "labels": labels}


def balanced(dataset, own_generator=False):
    weights = 1 / dataset.labels.bincount()[dataset.labels]
    generator = torch.Generator() if own_generator else None
    return WeightedRandomSampler(weights, len(dataset) - 8, generator=generator)


def _sample(number, noise):
    point = torch.sin(torch.arange(1.0, 7) * (number + 1))
    return point + 0.1 * noise, point[:3].argmax()


class Unseeded:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return _sample(index, self.rng.normal())


class OwnGenerator(Unseeded):
    """It also draws a new shift for each epoch."""

    def reseed(self, seed):
        self.rng = np.random.default_rng(seed)

    def set_epoch(self, epoch):
        self.shift = epoch + self.rng.normal() + random.random()

    def __getitem__(self, index):
        return _sample(index, self.rng.normal() + self.shift)


class Stream(IterableDataset):
    """Shuffled and augmented by the global generators, and with no state_dict."""

    def __init__(self, count=50):
        self.count = count

    def __iter__(self):
        for number in random.sample(range(self.count), self.count):
            yield _sample(number, torch.randn(6))


class Rewinding(IterableDataset):
    """Its state at the end of a pass means "start again"."""

    def __init__(self, count=50):
        self.count, self.position, self.passes = count, 0, 0

    def __iter__(self):
        order = random.Random(self.passes).sample(range(self.count), self.count)
        while self.position < self.count:
            self.position += 1
            yield _sample(order[self.position - 1], torch.randn(6))
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        self.position, self.passes = state["position"], state["passes"]


class Finishing(IterableDataset):
    """Its state at the end of a pass means "finished", and applies to the next pass only."""

    def __init__(self, count=50):
        self.count, self.position, self.start = count, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < self.count:
            self.position += 1
            yield _sample(self.position, torch.randn(6))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class Unreadable(Unseeded):
    def __getitem__(self, index):
        raise DataError("cat.png is not an image")


def ragged():
    return [(torch.zeros(6 + index % 2), 0) for index in range(16)]


def wide():
    return [(torch.zeros(9), 0)] * 16


def once():
    yield from Stream()


class Spiky(Classification):
    """Now and then a gradient that overflows in fp16, or a loss that is itself infinite."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = getattr(torch, dtype)

    def loss(self, model, batch):
        logits = self.predict(model, batch)
        assert logits.dtype == self.dtype
        loss = nn.functional.cross_entropy(logits, batch[1])
        spikes = [1e4, float("inf")] if self.dtype == torch.float16 else [1, 1]
        factor = random.choices([1, *spikes], [10, 1, 1])[0]
        return {"loss": loss * factor, "plain": loss}


class NoGradient(Classification):
    def loss(self, model, batch):
        return super().loss(model, batch).detach()


class NanGradient(Classification):
    def loss(self, model, batch):
        return super().loss(model, batch) + (model.head[1].bias.sum() * 0).sqrt()


class PerSample(Classification):
    def loss(self, model, batch):
        return model(batch[0]).sum(1)


class Scripted(Classification):
    """The Nth validation scores `scores[N]`, which takes state."""

    def __init__(self, scores):
        super().__init__()
        self.scores, self.done = scores, 0

    def metrics(self):
        objective = self

        class Next(torchmetrics.Metric):
            higher_is_better = True

            def update(self):
                pass

            def compute(self):
                objective.done += 1
                return torch.tensor(objective.scores[objective.done - 1], dtype=torch.float64)

        return {"score": Next()}

    def score(self, metrics, outputs, batch):
        metrics["score"].update()

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Meddler:
    """Changes the weights by chance, by its own state and by all that it is handed."""

    def __init__(self):
        self.events, self.drift = [], torch.zeros(())

    def before_step(self, training):
        seen = training.loss.item() + sum(training.metrics.values()) + training.epoch
        gradients = sum(each.grad is not None for each in training.model.parameters())
        self.drift = self.drift + 1e-4 * (seen + gradients + random.random())

    def after_step(self, training):
        with torch.no_grad():
            training.model.head[1].bias[0] += self.drift.item() + 1e-3 * np.random.normal()
        if training.step == 9:
            training.model.body.requires_grad_(False).eval()
        training.log({"drift": self.drift})

    def after_validation(self, training):
        self.events.append(training.step)

    def on_end(self, training):
        self.events.append("end")

    def state_dict(self):
        return {"events": self.events, "drift": self.drift}

    def load_state_dict(self, state):
        self.events, self.drift = state["events"], state["drift"]


class Unfreeze:
    """Hands the frozen body to the optimizer after `step`, as docs/training.md shows."""

    def __init__(self, model, optimizer, step):
        self.model, self.optimizer, self.step, self.done = model, optimizer, step, False

    def after_step(self, training):
        if training.step == self.step:
            self.unfreeze()

    def unfreeze(self):
        self.model.body.requires_grad_(True).train()
        self.optimizer.add_param_group({"params": self.model.body.parameters()})
        self.done = True

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        if state["done"]:
            self.unfreeze()


class Diary:
    """Writes down each event, and the weights that an attempt starts with."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def _write(self, event, training):
        with Path("diary.txt").open("a") as file:
            print(event, training.step, training.epoch, *training.metrics, file=file)

    def on_start(self, training):
        self._write("on_start", training)
        torch.save(training.model.state_dict(), f"start-{training.attempt}.pt")
        if self.stop_at == 0:
            training.stop()

    def before_step(self, training):
        self._write("before_step", training)

    def after_step(self, training):
        self._write("after_step", training)
        if training.step == self.stop_at:
            training.stop()

    def after_validation(self, training):
        self._write("after_validation", training)

    def on_end(self, training):
        self._write("on_end", training)


class Forgetful:
    def state_dict(self):
        return {}


class Drift:
    """Moves a frozen parameter, as a momentum teacher's update does."""

    def after_step(self, training):
        if training.step == 1:
            training.model.body.bias.data += 1


class FlushAndKill:
    """Dies in its first attempt at `step`, after the curves have reached the store."""

    def __init__(self, step):
        self.step = step

    def after_step(self, training):
        if (training.attempt, training.step) == (1, self.step):
            [losses] = [each for each in gc.get_objects() if type(each) is LossLogger]
            losses.read()
            losses.metric_logger.flush()
            os.kill(os.getpid(), signal.SIGKILL)


class NoWaiting:
    """From step `first` to `last`, a wait for the GPU is an error. Losses are read each step."""

    def __init__(self, first, last, read=False):
        self.first, self.last, self.read = first, last, read
        loggers._READ_SECONDS = 0

    def after_step(self, training):
        watched = self.first <= training.step < self.last
        torch.cuda.set_sync_debug_mode("error" if watched else "default")
        if self.read:
            training.loss.item()


class LateReadings:
    def on_start(self, _):
        answers = itertools.cycle([False, False, True])
        loggers._READ_SECONDS, loggers.Readback.has_arrived = 0, lambda _: next(answers)


class Jitter:
    """Noise from one seeded generator of each kind."""

    def __init__(self):
        self.others = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]
        self.torch, self.unused = torch.Generator().manual_seed(0), random.Random()

    def __call__(self, x):
        shift = sum(each.random() for each in self.others)
        return x + 0.1 * (shift + torch.randn(x.shape, generator=self.torch))


def jittering_model():
    model, jitter = nn.Linear(6, 3), Jitter()
    model.register_forward_pre_hook(lambda _, inputs: jitter(inputs[0]))
    return model


class JitteringObjective(Classification):
    def __init__(self):
        super().__init__()
        self.jitter = Jitter()

    def loss(self, model, batch):
        return super().loss(model, (self.jitter(batch[0]), batch[1]))


class JitteringHook:
    def on_start(self, training):
        self.jitter = Jitter()

    def before_step(self, training):
        training.batches[:] = [(self.jitter(x), y) for x, y in training.batches]
