"""The user's code in the benchmark's recipes. The peers train the same models on the same data."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.bench.states import ResNet50
from benchmarks.bench.turns import taking_turns
from trainrelay.model_zoo.digits import SmallCnn


class Images(torch.utils.data.Dataset):
    """`count` samples, of which 1,024 differ."""

    def __init__(self, count, shape=(1, 8, 8)):
        self.count, self.images = count, torch.rand(1024, *shape)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.images[index % 1024], index % 10


def cnn_in_turns(turn, pipe):
    return taking_turns(SmallCnn(), turn, pipe)


def resnet_in_turns(turn, pipe, width):
    return taking_turns(ResNet50(width=width), turn, pipe)


class KillOnce:
    """A hook. It writes the seconds from its kill to the end of the next attempt's first step."""

    def __init__(self, step, file):
        self.step, self.file = step, Path(file)

    def after_step(self, training):
        if training.attempt > 1:
            self.file.write_text(str(time.time() - float(self.file.read_text())))
            training.stop()
        elif training.step == self.step:
            self.file.write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)


def bare_loop(model, data, steps):
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(data, 64, shuffle=True)
    for _, (images, labels) in zip(range(steps), loader, strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return optimizer


def recipe(folder, model, data, batch_size=64, **sections):
    """A file. `model` and `data` are each a callable and its arguments."""

    def call(made_by, args):
        return {"target": f"{made_by.__module__}:{made_by.__name__}", "args": args}

    content = {"name": "bench", "model": call(*model), "export": {"formats": []}, **sections}
    content["data"] = {"train": call(*data), "batch_size": batch_size}
    file = Path(folder, "bench.yaml")
    file.write_text(json.dumps(content))
    return file
