"""The table that the recipe trains on. It grows, its oldest rows expire, and its labels drift."""

import math
import random

_HEADER = "x,y,noise,region,segment\n"
_FIRST_ROWS, _ARRIVING, _EXPIRING = 1200, 64, 60
_REGIONS = ("north", "south", "east", "west")
_RADIANS_A_NIGHT = 0.02


class Table:
    def __init__(self, seed):
        self._chance, self._turned = random.Random(seed), 0
        self._classes, self._added = ["a", "b", "c"], []
        self.rows = [self._row() for _ in range(_FIRST_ROWS)]

    def grow(self):
        self._turned += _RADIANS_A_NIGHT
        self.rows = self.rows[_EXPIRING:] + [self._row() for _ in range(_ARRIVING)]

    def add_class(self):
        """It comes with a backlog of rows, so that a model that knows it is plainly better."""
        self._added.append(label := f"new{len(self._added) + 1}")
        self.rows += [self._row(label) for _ in range(len(self.rows) // 5)]
        return label

    def text(self, kind="plain"):
        labels = [row[-1] for row in self.rows]
        if kind == "corrupt labels":
            self._chance.shuffle(labels)
        lines = [",".join([*row[:-1], label]) for row, label in zip(self.rows, labels, strict=True)]
        # An export that broke off has its header, and nothing else.
        return _HEADER + ("" if kind == "broken file" else "\n".join(lines) + "\n")

    def _row(self, label=None):
        """Each of the first classes has a third of the plane, and the borders turn every night."""
        chance = self._chance
        if label is None and self._added and chance.random() < 0.1 * len(self._added):
            label = chance.choice(self._added)
        x, y = chance.gauss(0, 1), chance.gauss(0, 1)
        if label is None:
            angle = math.atan2(y, x) + self._turned + chance.gauss(0, 0.1)
            label = self._classes[int(angle / math.tau * 3 % 3)]
        else:
            x, y = x / 3 + 4 * (-1) ** self._added.index(label), y / 3 + 4
        noise = "" if chance.random() < 0.05 else f"{chance.gauss(0, 1):.4f}"
        return f"{x:.4f}", f"{y:.4f}", noise, chance.choice(_REGIONS), label
