"""Real data for the benchmark of optimized exports."""

import os
import random
from pathlib import Path

from torch.nn import functional

from trainrelay.model_zoo.fashion_mnist import FashionMNIST

FORTUNES = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))
TOPICS = "computers", "law", "startrek", "food"


class Clothes:
    """The first `count` images of Fashion-MNIST, as RGB of `size` pixels."""

    def __init__(self, split, count, size):
        self.data = FashionMNIST(split, os.environ.get("FASHION_MNIST"))
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image, label = self.data[index]
        resized = functional.interpolate(image[None], self.size, mode="bilinear")
        return resized[0].repeat(3, 1, 1), label


def fortunes(split, count):
    """Quotations from the package fortunes, labelled with the file that each is in."""
    rows = []
    for label, topic in enumerate(TOPICS):
        texts = (FORTUNES / topic).read_text(errors="replace").split("\n%\n")
        rows += [(text, label) for text in texts[:250] if text.strip()]
    random.Random(0).shuffle(rows)
    half = len(rows) // 2
    return (rows[:half] if split == "train" else rows[half:])[:count]
