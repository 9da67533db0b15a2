"""Models whose own clearest answers are the labels, so that any loss is the candidate's."""

import itertools
import random

import numpy as np
import torch
from torch import nn
from torchmetrics import MeanSquaredError

from trainrelay.model_zoo.objectives import Classification


def seeded(*make_layers):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(*(make() for make in make_layers))
        for weight in (each for each in model.parameters() if each.ndim > 1):
            nn.init.kaiming_normal_(weight)
            weight.data -= weight.data.mean(1, keepdim=True)
    return model.eval()


@torch.no_grad()
def dense(outliers=()):
    """Each layer in `outliers` gets one input 10,000 times as large, and gives the same outputs."""
    hidden = [lambda: nn.Linear(96, 96), nn.ReLU] * 6
    model = seeded(*hidden, lambda: nn.Linear(96, 3))
    for number in outliers:
        model[number - 2].weight[0] *= 1e4
        model[number - 2].bias[0] *= 1e4
        model[number].weight[:, 0] /= 1e4
    return model


class Residual(nn.Conv2d):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def convolutional():
    return seeded(
        lambda: nn.Unflatten(1, (6, 4, 4)),
        lambda: nn.Conv2d(6, 32, 3, padding=1),
        nn.ReLU,
        lambda: Residual(32, 32, 3, padding=1),
        nn.Flatten,
        lambda: nn.Linear(512, 3),
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(20, 32), nn.LSTM(32, 64, batch_first=True)
        self.mix, self.head = nn.Linear(64, 64), nn.Linear(64, 3)

    def forward(self, tokens):
        return self.head(self.mix(self.lstm(self.embed(tokens))[0]).mean(1))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = dense(), dense(outliers=[4])[:5]

    def forward(self, x):
        return self.main(x), self.side(x)


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(96, 3)

    def forward(self, x):
        features = x.tanh() + x
        return self.head(features), features, features + x


def saturating():
    """On inputs near their largest, every pair of products is as large as it can be."""
    model = nn.Linear(96, 3, bias=False)
    nn.init.ones_(model.weight)
    return model


class Rows:
    classes = ["ant", "bee", "wasp"]

    def __init__(self, teacher="dense", seed=0, count=120):
        rows = torch.randn(2 * count, 96, generator=torch.Generator().manual_seed(seed))
        with torch.no_grad():
            scores = globals()[teacher]()(rows)
        best, second = scores.topk(2).values.T
        clearest = (best - second).argsort(descending=True)[:count].sort().values
        self.rows, self.labels = rows[clearest], scores.argmax(1)[clearest]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], int(self.labels[index])

    def raw(self, index):
        return {"values": self.rows[index].tolist()}


class Reshuffled(torch.utils.data.IterableDataset):
    passes = itertools.count()

    def __iter__(self):
        rows = list(Rows(seed=1))
        random.Random(next(self.passes)).shuffle(rows)
        return iter(rows)


def shifted():
    """Rows whose range says nothing of the validation rows'."""
    rows = Rows()
    rows.rows = rows.rows * 1000
    return rows


class Error(Classification):
    def metrics(self):
        return {"error": MeanSquaredError()}

    def score(self, metrics, outputs, batch):
        metrics["error"].update((outputs.argmax(1) != batch[1]).float(), torch.zeros(len(outputs)))


def accuracy(run, rows):
    return float(np.mean(np.asarray(run(rows.rows)).argmax(1) == rows.labels.numpy()))
