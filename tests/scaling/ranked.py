"""A user's file for runs of several processes."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import tiny
import torch
import torch.distributed as dist
import torchmetrics
import trouble
import user_code
from torch import nn

from trainrelay.checkpoint.save import snapshot
from trainrelay.model_zoo.objectives import Classification
from trainrelay.store.local_files import LocalFiles


def note(name, **fields):
    rank = dist.get_rank() if dist.is_initialized() else 0
    with Path(f"{name}.jsonl").open("a") as file:
        file.write(json.dumps({"rank": rank, **fields}) + "\n")


class Only:
    """Has `hook` in one rank alone."""

    def __init__(self, rank, hook):
        if dist.get_rank() == rank:
            for event in ("on_start", "before_step", "after_step", "on_end"):
                if hasattr(hook, event):
                    setattr(self, event, getattr(hook, event))

    def on_end(self, training):
        pass


class Numbered(tiny.Points):
    """A sample's first value is its number."""

    def __getitem__(self, index):
        point, label = self.points[index].clone(), self.labels[index]
        point[0] = index / 64
        return point, label


class NumberedStream(torch.utils.data.IterableDataset):
    def __init__(self, **points):
        self.points = Numbered(**points)

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


class ListSamples:
    def after_step(self, training):
        samples = [round(64 * x) for batch in training.batches for x in batch[0][:, 0].tolist()]
        note("samples", step=training.step, samples=samples)


class Counting(Classification):
    """One metric of each kind of state."""

    def metrics(self):
        return super().metrics() | {
            "sum": torchmetrics.SumMetric(),
            "most": torchmetrics.MaxMetric(),
            "ranks": torchmetrics.SpearmanCorrCoef(),
            "pearson": torchmetrics.PearsonCorrCoef(),
            "both": torchmetrics.MetricCollection(
                {"f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro")}
                | {"recall": torchmetrics.Recall("multiclass", num_classes=3, average="macro")}
            ),
        }

    def score(self, metrics, outputs, batch):
        super().score(metrics, outputs, batch)
        points, labels = batch
        for name in ("sum", "most"):
            metrics[name].update(64 * points[:, 0] + 1)
        for name in ("ranks", "pearson"):
            metrics[name].update(points[:, 1], points[:, 2])
        metrics["both"].update(outputs, labels)


class Homemade(Classification):
    def metrics(self):
        class Mean(nn.Module):
            higher_is_better = True

            def reset(self):
                pass

        return {"mean": Mean()}


class Memory:
    """Keeps what only its own rank has seen, and moves that rank's next batch by it."""

    def __init__(self):
        self.mean, self.seen, self.constant = torch.zeros(6), 0, torch.ones(1000)

    def before_step(self, training):
        points = training.batches[0][0]
        points += 0.1 * self.mean + 1e-3 * self.seen
        self.mean, self.seen = points.mean(0), self.seen + len(points)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Average:
    """Holds tensors that are placed as the model's are."""

    def on_start(self, training):
        self.sums = [torch.zeros_like(each) for each in training.model.parameters()]

    @torch.no_grad()
    def after_step(self, training):
        for total, parameter in zip(self.sums, training.model.parameters(), strict=True):
            parameter.mul_(0.99).add_(total.lerp_(parameter, 0.5), alpha=0.01)

    def state_dict(self):
        return self.sums

    def load_state_dict(self, sums):
        self.sums = sums


class Stop:
    def __init__(self, step):
        self.step = step

    def after_step(self, training):
        if training.step == self.step:
            training.stop()


class Leave:
    """Stops the first attempt that gets to each of `steps`, as a scheduler would."""

    def __init__(self, steps):
        self.steps = steps

    def after_step(self, training):
        if training.step in self.steps:
            signal.raise_signal(signal.SIGTERM)


class Traffic:
    """Writes down what each rank does with the checkpoints' files."""

    def __init__(self, shard_bytes=None):
        snapshot.SHARD_BYTES = shard_bytes or snapshot.SHARD_BYTES
        for verb in ("put", "get", "delete"):
            setattr(LocalFiles, verb, self.noting(verb, getattr(LocalFiles, verb)))

    def noting(self, verb, method):
        def noted(files, path, *content):
            if path.startswith("checkpoints/"):
                note("traffic", verb=verb, path=path, restoring=not hasattr(self, "has_begun"))
            return method(files, path, *content)

        return noted

    def before_step(self, training):
        self.has_begun = True


class BadCable:
    """In the second attempt, the first shard that this rank asks for is never read right."""

    def on_start(self, training):
        get, bad = LocalFiles.get, []

        def flaky(files, path):
            if not bad and path.endswith(".safetensors"):
                bad.append(path)
            return b"noise" if path in bad else get(files, path)

        if training.attempt == 2:
            LocalFiles.get = flaky


class AtExit:
    def on_start(self, training):
        sys.modules["atexit"].register(note, "exits", pid=os.getpid())


class Blocks(nn.Module):
    """Rows that do not divide by three, fewer rows than ranks, and a layer that is seldom used."""

    def __init__(self, width=10):
        super().__init__()
        self.stem, self.rare = nn.Linear(6, width), nn.Linear(width, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.after = nn.Sequential(nn.Linear(width, 2), nn.ReLU(inplace=True), nn.Linear(2, width))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.head(x + self.after(x[:, None])[:, 0])


class Routed(Blocks):
    def forward(self, x):
        hidden, is_rare = self.stem(x), x[:, :1] > 1.2
        return self.head(hidden + is_rare * self.rare(hidden) if is_rare.any() else hidden)


class Scaled(Blocks):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))


class Tempered(Classification, nn.Module):
    """An objective that learns too."""

    def __init__(self):
        nn.Module.__init__(self)
        Classification.__init__(self)
        self.scale = nn.Parameter(torch.ones(1))
        Tempered.last = self

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]) * self.scale, batch[1])


def with_objective(model):
    return torch.optim.SGD([*model.parameters(), *Tempered.last.parameters()], lr=0.1)


def padded(samples):
    return tuple(user_code.pad(samples).values())


def uneven():
    return tiny.Points(50 + dist.get_rank())


class Pause:
    """The first attempt goes no further than `step`, and says so once its last save is over."""

    def __init__(self, step, marker):
        def say(training):
            Path(marker).touch()
            time.sleep(3600)

        trouble.say = say
        self.cue = trouble.At(step, "say", saved=step // 5 * 5).after_step

    def after_step(self, training):
        if (training.attempt, training.rank) == (1, 0):
            self.cue(training)


class Where:
    def on_start(self, training):
        print("trained with", __file__)
