"""The user's data sets and model, for versions with a processor."""

import numpy as np
import torch
from torch import nn

from trainrelay.model_zoo.objectives import MeanError, Regression

POINTS = np.random.RandomState(0).standard_normal((60, 6)).astype(np.float32)
LABELS = POINTS[:, :3].argmax(1)
WORDS = {"a": ("ant", "asp"), "b": ("bee", "bat"), "c": ("cow", "cat")}


class Flat(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1))


class Rows(torch.utils.data.Dataset):
    """The class is the largest of the first three numbers, or else of the last three."""

    def __init__(self, processor, classes="abc", drifted=False):
        self.processor, self.classes = processor, list(classes)
        self.names = ["abc"[n] for n in (POINTS[:, 3:].argmax(1) if drifted else LABELS)]
        self.kept = [n for n, name in enumerate(self.names) if name in classes]

    def __len__(self):
        return len(self.kept)

    def raw(self, index):
        x, name = POINTS[self.kept[index]], self.names[self.kept[index]]
        image = np.tile(x.repeat(2), (12, 1)).tobytes()
        return {"x": x.tolist(), "image": image, "text": WORDS[name][index % 2]}

    def __getitem__(self, index):
        return torch.from_numpy(self.processor.preprocess([self.raw(index)])[0]), self.label(index)

    def label(self, index):
        return self.classes.index(self.names[self.kept[index]])


class Unnamed(Rows):
    """It has no attribute `classes`."""

    def __init__(self, processor, classes="abc"):
        super().__init__(processor, classes)
        self.order = vars(self).pop("classes")

    def label(self, index):
        return self.order.index(self.names[self.kept[index]])


class Private(Rows):
    def raw(self, index):
        return {"name": "Ann", "password": "hunter2"} | super().raw(index)


class FirstWords(Rows):
    def raw(self, index):
        return {"text": WORDS[self.names[self.kept[index]]][0]}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, processor, classes="abc"):
        self.rows, self.classes = Rows(processor, classes), list(classes)

    def __iter__(self):
        return (self.rows[n] for n in range(len(self.rows)))

    def raw_rows(self):
        return map(self.rows.raw, range(len(self.rows)))


class Scaled(Rows):
    """The target is 100 + 10 times the first number, in the processor's scale."""

    def __init__(self, processor):
        super().__init__(processor)
        self.classes = None

    def label(self, index):
        return np.float32(10 * POINTS[index, 0] / self.processor.scale)


class Prices(Scaled):
    def truth(self, index):
        return 100 + 10 * float(POINTS[index, 0])


class OnlyLoss(Regression):
    def metrics(self):
        return {"loss": MeanError()}

    def score(self, metrics, outputs, batch):
        metrics["loss"].update((outputs[:, 0] - batch[1]).abs())
