"""The user's file of these tests: models of known quality, and data that can change or stall."""

import os
import random
import time
from pathlib import Path

import torch
from torch import nn

from trainrelay.model_zoo.objectives import Classification


class Linear(nn.Linear):
    def __init__(self):
        super().__init__(6, 3, bias=False)


class Masked(Linear):
    def forward(self, x, mask):
        logits = super().forward(x * mask)
        return {"logits": logits, "label": logits.argmax(1)}


class Points(torch.utils.data.Dataset):
    """The label is the largest of the first three values, or of the last three after a drift."""

    classes = ["a", "b", "c"]

    def __init__(self, name):
        self.name = name
        self.points = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
        start = 3 if os.environ.get("POINTS") == "drifted" else 0
        self.labels = self.points[:, start : start + 3].argmax(1)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        if os.environ.get("POINTS") == "unreachable":
            raise ConnectionError("the data is out of reach")
        while (hold := Path(os.environ.get("HOLDS", "none"), self.name)).exists():
            hold.with_suffix(".waiting").write_text(str(os.getpid()))
            time.sleep(0.02)
        return self.points[index], self.labels[index]


class MaskedPoints(Points):
    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return {"x": x, "mask": (x > -1).long(), "labels": label}


class SameMetrics(Classification):
    """Hands out the same metric objects each time, as an objective may."""

    def __init__(self):
        super().__init__()
        self.kept = super().metrics()

    def metrics(self):
        return self.kept


def fit(rows=60, mean=0.0, first=0):
    """A night's `data.prepare`."""
    return {"mean": mean, "val": list(range(first, first + rows))}


class Centred(torch.utils.data.Dataset):
    """Subtracts a mean from the first value. The label is the largest of the first three."""

    def __init__(self, rows, mean=0.0):
        points = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))[rows]
        self.labels = points[:, :3].argmax(1)
        points[:, 0] -= mean + float(os.environ.get("OWN_MEAN", 0))
        self.points = points

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index], self.labels[index]


class Jittered(Centred):
    """Adds noise that no seed can repeat."""

    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x + 0.1 * torch.tensor([random.SystemRandom().gauss(0, 1) for _ in x]), label


class Pooled(Linear):
    def forward(self, x):
        return super().forward(x.mean(1))


class Sequences(Points):
    """Each point, repeated to `length`."""

    def __init__(self, length):
        super().__init__("sequences")
        self.length = length

    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x.repeat(self.length, 1), label


class KnowsModel(Classification):
    def __init__(self, model):
        super().__init__()


class Shifted(Classification):
    """Adds a fitted value to the first output, as a regressor's objective adds a mean."""

    def __init__(self, shift):
        super().__init__()
        self.shift = torch.tensor([shift, 0, 0])

    def score(self, metrics, outputs, batch):
        super().score(metrics, outputs + self.shift, batch)
