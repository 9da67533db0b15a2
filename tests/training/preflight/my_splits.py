"""A user's file: ways to cut one data set in two, and data that can be replaced."""

import functools
import random
from pathlib import Path

import numpy as np
import tiny
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, random_split


def pool(count=200):
    points = tiny.Points(count)
    return TensorDataset(points.points, points.labels)


def cut(rows, part):
    edge = len(rows) * 4 // 5
    return rows[:edge] if part == 0 else rows[edge:]


def plain(part):
    return random_split(pool(), [160, 40])[part]


class Augmented:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        point, label = self.inner[index]
        return point + torch.randn(6), label


def augmented(part):
    return plain(part) if part else Augmented(plain(part))


def by_numpy(part):
    rows = cut(np.random.permutation(200), part)
    return TensorDataset(*pool()[rows])


def by_shuffle(part):
    rows = list(pool())
    random.shuffle(rows)
    return cut(rows, part)


class Computed:
    """Only reading a row tells what it holds."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.sin(torch.arange(1.0, 7) * (index + 1)), index % 3


def computed(part):
    subset = random_split(Computed(), [160, 40])[part]
    return subset if part else Augmented(subset)


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def streamed(part):
    rows = plain(part)
    return Stream(lambda: (rows[index] for index in range(len(rows))))


@functools.cache
def drawn_pool():
    return drawn(0, 200)


def from_a_drawn_pool(part):
    return random_split(drawn_pool(), [160, 40])[part]


GENERATOR = torch.Generator().manual_seed(0)


def by_one_generator(part):
    return random_split(pool(), [160, 40], GENERATOR)[part]


@functools.cache
def both():
    return random_split(pool(), [160, 40])


def cached(part):
    return both()[part]


BOTH = random_split(pool(), [160, 40])


def at_import(part):
    return BOTH[part]


def seeded(part):
    return random_split(pool(), [160, 40], torch.Generator().manual_seed(0))[part]


def seeded_globally(part):
    torch.manual_seed(0)
    return plain(part)


def drawn(part, count=160):
    points = torch.randn(40 if part else count, 6)
    return TensorDataset(points, points[:, :3].argmax(1))


def drawn_and_split(part):
    return random_split(drawn(0), [130, 30])[part]


def few_distinct_rows(part):
    points = torch.randint(2, (40 if part else 160, 6)).float()
    return TensorDataset(points, points[:, :3].argmax(1))


def sampled_from_train(part):
    return Subset(pool(), random.sample(range(200), 40)) if part else pool()


def on_disk(name):
    return TensorDataset(*torch.load(f"{name}.pt"))


def stream_on_disk(name):
    return Stream(lambda: zip(*torch.load(f"{name}.pt"), strict=True))


class Vouched(TensorDataset):
    def __init__(self, name):
        super().__init__(*torch.load(f"{name}.pt"))

    def fingerprint(self):
        return "one"


class Jittery(TensorDataset):
    def __init__(self, name):
        super().__init__(*torch.load(f"{name}.pt"))

    def __getitem__(self, index):
        point, label = super().__getitem__(index)
        return point + np.random.default_rng().normal(), label


def function(run):
    run.checkpointer({"model": run.model}).restore()
    if not run.step:
        run.commit(1)
        if Path("fail").exists():
            raise RuntimeError("the first attempt fails")
    return run.model
