"""The models and data of soak.py's recipes, and the digest by which it compares runs."""

import hashlib
import random

import numpy as np
import torch
from torch import nn

from trainrelay import tree
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.checkpoint.restore import read_state
from trainrelay.runs.report import describe
from trainrelay.store.lookup import default_store, find_run


class Images(torch.utils.data.Dataset):
    """Augmented with the generators of torch, NumPy and Python."""

    def __init__(self, count=100, seed=0):
        self.images = torch.randn(count, 2, 6, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        noise = torch.randn_like(image) * random.random() + float(np.random.normal())
        return image + 0.1 * noise, int(image[0].mean() > image[1].mean())


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        images = Images()
        return (images[index] for index in range(len(images)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 2))

    def forward(self, x):
        return self.head(self.body(x))


class Wide(nn.Module):
    """Its tensors are large enough for torch to share tanh, exp and sqrt among threads."""

    def __init__(self, width=8192):
        super().__init__()
        self.body, self.head = nn.Linear(72, width), nn.Linear(width, 2)
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def forward(self, x):
        hidden = self.body(x.flatten(1)).tanh().exp()
        if self.training:
            self.scale.lerp_(hidden.detach().mean(), 0.1)
        return self.head(hidden / self.scale)


class Cooling:
    """A hook whose state affects the weights."""

    def __init__(self):
        self.heat = 0.01

    def after_step(self, training):
        self.heat *= random.uniform(0.9, 1)
        with torch.no_grad():
            for parameter in training.model.parameters():
                parameter += self.heat * torch.randn_like(parameter)

    def state_dict(self):
        return {"heat": self.heat}

    def load_state_dict(self, state):
        self.heat = state["heat"]


def outcome(id):
    """What must be equal for two runs, and the steps that this one's attempts resumed from."""
    run = find_run(default_store(), id)
    history, report, digest = read_history(run), describe(run), hashlib.sha256()
    for which in ("latest", "best"):
        for path, value in tree.leaves(read_state(run.files, history.choose(which))):
            is_tensor = isinstance(value, torch.Tensor)
            plain = value.numpy().tobytes().hex() if is_tensor else value
            digest.update(repr((path, plain)).encode())
    used = {path for each in history.live for path in (each.position.path, *each.shard_paths)}
    facts = {
        "state": digest.hexdigest(),
        "status": report["status"],
        "damage": [how for each in verify_checkpoints(run) for how in each["damage"]],
        "stray files": sorted(set(history.files) - used),
    }
    return facts, [each["resumed_from"] for each in report["attempts"]]
