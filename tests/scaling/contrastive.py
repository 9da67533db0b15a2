"""A user's file with a loss that compares the samples of a batch."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from trainrelay.model_zoo.objectives import MeanError


class Encoder(nn.Module):
    def __init__(self, dropout=0.0, norm=False):
        super().__init__()
        self.noise, self.dropout = torch.Generator().manual_seed(0), dropout
        middle = nn.BatchNorm1d(10) if norm else nn.Identity()
        layers = nn.Linear(6, 10), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(10, 5)
        self.layers, self.scale = nn.Sequential(*layers), nn.Parameter(torch.tensor([3.0]))

    def forward(self, x):
        if self.training and self.dropout:
            x = x + 0.1 * torch.randn(x.shape, generator=self.noise)
        return self.layers(x)


class Scored:
    def inputs(self, batch):
        return (batch[0],), {}

    def metrics(self):
        return {"loss": MeanError()}

    def score(self, metrics, outputs, batch):
        metrics["loss"].update(outputs.norm(dim=1))


class TwoViews(Scored):
    def embed(self, model, batch):
        points, labels = batch
        views = [model(points.add_(0.1)), model(points * 0.5)]
        return {"views": views, "labels": labels, "scale": model.scale[0]}

    def whole_batch_loss(self, embedded):
        one, other = (F.normalize(each) for each in embedded["views"])
        logits = embedded["scale"] * one @ other.T + embedded["labels"]
        return {"match": F.cross_entropy(logits, torch.arange(len(one))), "size": one.mean()}


class Forgetful(TwoViews):
    calls = itertools.count()

    def embed(self, model, batch):
        return super().embed(model, (batch[0] + next(self.calls), batch[1]))


class Ragged(TwoViews):
    def embed(self, model, batch):
        return model(batch[0])[:, : len(batch[0])]


class Both(TwoViews):
    def loss(self, model, batch):
        return model(batch[0]).sum()
