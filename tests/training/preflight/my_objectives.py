"""A user's file: losses that can be cut, and losses that cannot."""

import random
import signal

import numpy as np
import tiny
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from trainrelay.model_zoo.objectives import Classification, MeanScore


class Bias(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return x + self.bias[:, None]


def completions(lengths):
    """The first has tokens of class 0, and the others of class 1."""
    return [
        (torch.zeros(2, 9), torch.tensor([min(row, 1)] * length + [-100] * (9 - length)))
        for row, length in enumerate(lengths)
    ]


class Base:
    def inputs(self, batch):
        return (batch[0],), {}

    def metrics(self):
        return {"rows": MeanScore()}

    def score(self, metrics, outputs, batch):
        metrics["rows"].update(torch.tensor([len(outputs)]))


class TokenMean(Base):
    """With no labelled token, its gradient is NaN too."""

    def loss(self, model, batch):
        losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
        counted = batch[1] >= 0
        return (losses * counted).sum() / counted.sum()


class NoisyTokenMean(TokenMean):
    def loss(self, model, batch):
        return super().loss(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))


class Weighted(TokenMean):
    def weight(self, batch):
        return (batch[1] >= 0).sum()


class WronglyWeighted(TokenMean):
    def weight(self, batch):
        return batch[1].numel()


class NegativeWeight(TokenMean):
    def weight(self, batch):
        return -1


class RowMean(Classification):
    """The `weight` that it inherits counts tokens, which is wrong for it."""

    def loss(self, model, batch):
        losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (losses.sum(1) / (batch[1] >= 0).sum(1)).mean()


class Doubled(Classification):
    def loss(self, model, batch):
        return 2 * super().loss(model, batch)


class Sum(Base):
    def loss(self, model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")


class Contrastive(Base):
    def __init__(self, noise=0.0):
        self.noise = noise

    def loss(self, model, batch):
        x = batch[0]
        queries, keys = (model(x + self.noise * torch.randn_like(x)) for _ in range(2))
        return functional.cross_entropy(queries @ keys.T, torch.arange(len(x)))


class Gathering(Base):
    """Its negatives are those of all ranks."""

    def loss(self, model, batch):
        queries = model(batch[0])
        keys = [torch.empty_like(queries) for _ in range(dist.get_world_size())]
        dist.all_gather(keys, queries.detach())
        labels = torch.arange(len(queries)) + dist.get_rank() * len(queries)
        return functional.cross_entropy(queries @ torch.cat(keys).T, labels)


class OwnMixup(Base):
    def __init__(self):
        self.generator, self.weight = np.random.default_rng(0), torch.tensor([1.0, 1, 1])

    def loss(self, model, batch):
        x, y = batch
        share, order = self.generator.beta(1, 1), torch.randperm(len(x))
        logits = 20 * model(x.lerp(x[order], 1 - share))
        losses = [functional.cross_entropy(logits, each, self.weight) for each in (y, y[order])]
        return share * losses[0] + (1 - share) * losses[1]


def mixing_collate(samples):
    x, y = torch.utils.data.default_collate(samples)
    share, y = random.random(), functional.one_hot(y, 3).float()
    return x.lerp(x.flip(0), share), y.lerp(y.flip(0), share)


class Penalized(Base):
    def loss(self, model, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()


class AlwaysTraining(nn.Module):
    """Eval mode turns off neither its batch statistics nor its dropout."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(6, track_running_stats=False), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(functional.dropout(self.norm(x), 0.5))


calls = 0


class Restless(tiny.Net):
    """Every call changes it, in eval mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.history, self.generator = [], torch.Generator().manual_seed(1)

    def forward(self, x):
        global calls
        calls += 1
        self.seen += 1
        self.history.append(torch.rand((), generator=self.generator).item())
        self.head[1].weight.data.mul_(0.999999)
        return super().forward(x) * (1 + 0.01 * (calls + self.seen.item() + sum(self.history)))


def renormed():
    """Its large weights are zeros, or change in each forward pass."""
    model = nn.Sequential(nn.Linear(6, 6000), nn.Linear(6000, 3))
    nn.init.zeros_(model[1].weight)

    def shrink(layer, inputs, outputs):
        layer.weight.data.mul_(1 - 2e-7)

    model[0].register_forward_hook(shrink)
    return model


class Counting(tiny.Points):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        point, label = super().__getitem__(index)
        return point + 0.01 * self.reads, label


class Cursor(torch.utils.data.IterableDataset):
    def __init__(self, noise=0.0):
        self.points, self.position = tiny.Points(500, noise=noise), 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.points[self.position % 500]


class Hungry(tiny.Net):
    """In the last process, more than `most` rows do not fit."""

    def __init__(self, most):
        super().__init__()
        is_last = not dist.is_initialized() or dist.get_rank() + 1 == dist.get_world_size()
        self.most = most if is_last else 1000

    def forward(self, x):
        if len(x) > self.most:
            raise torch.OutOfMemoryError
        return super().forward(x)


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))


class Tempered(Base, nn.Module):
    def __init__(self, kind="parameter"):
        super().__init__()
        self.kind = kind
        one = torch.ones(())
        self.scale = one.requires_grad_() if kind == "tensor" else nn.Parameter(one)
        self.scale.requires_grad_(kind != "frozen")
        if kind == "own optimizer":
            self.optimizer = torch.optim.SGD([self.scale], lr=0.1)

    def loss(self, model, batch):
        scale = self.scale.detach() if self.kind == "unused" else self.scale
        return functional.cross_entropy(model(batch[0]) * scale, batch[1])


class Distilled(Base):
    def __init__(self, model, training):
        self.student, self.head = model, model.head
        self.teacher = tiny.Net().train(training)

    def loss(self, model, batch):
        return functional.mse_loss(model(batch[0]), self.teacher(batch[0]))


class Stop:
    def __init__(self, step):
        self.step = step

    def after_step(self, training):
        if (training.step, training.attempt) == (self.step, 1):
            signal.raise_signal(signal.SIGTERM)


class Misspelt(Stop):
    def after_validaton(self, training):
        pass
