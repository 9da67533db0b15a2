"""A user's file: plain PyTorch, with every common source of randomness."""

import random

import numpy as np
import torch
from torch import nn


class Points(torch.utils.data.Dataset):
    classes = ["a", "b", "c"]

    def __init__(self, count=50, seed=0, noise=0.0):
        generator = torch.Generator().manual_seed(seed)
        self.points = torch.randn(count, 6, generator=generator)
        self.labels = self.points[:, :3].argmax(1)
        self.noise = noise

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        jitter = torch.randn(6) + random.random() + float(np.random.normal())
        return self.points[index] + self.noise * jitter, self.labels[index]


class Net(nn.Module):
    def __init__(self, width=16, classes=3):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, classes))

    def forward(self, x):
        return self.head(self.body(x))
