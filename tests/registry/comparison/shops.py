"""The user's file of these tests: rows with fields, and splits that may leak."""

from functools import cache

import torch
from torch.utils.data import Dataset, random_split

MARKUP = "![x](http://example.invalid/x.png) | <b>`a`</b>\n# www.example.invalid"


class Bare(Dataset):
    """The label is the largest of three values: the first three, or the last in a new shop."""

    classes = ["a", "b", "c"]

    def __init__(self, count=400, seed=0, new_shop=0, width=6):
        self.points = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
        self.new_shop = new_shop

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point, point[3:].argmax() if index < self.new_shop else point[:3].argmax()


class Shops(Bare):
    def raw(self, index):
        return {"shop": MARKUP if index < self.new_shop else "old", "customer": index // 4}


def leaky(part):
    return random_split(Bare(), [200, 200])[part]


@cache
def _split():
    return random_split(Bare(), [200, 200])


def cached(part):
    return _split()[part]
