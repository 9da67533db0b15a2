"""Taking back a trial's changes must not harm, or trip over, what the user's objects hold."""

import enum
import math
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch

from trainrelay.reproducibility.preserve import preserved_data


class Label(enum.IntEnum):
    CAT = 0


class Augmented(list):
    def __iter__(self):
        return (each + 0.5 for each in super().__iter__())


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_unusual_objects_are_restored():
    held = SimpleNamespace(
        labels=Label,
        rows=Augmented([1, 2]),
        recent=OrderedDict(a=1, b=2),
        missing=torch.tensor(math.nan).expand(3),
        quantized=torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.quint8),
        totals=torch.tensor([math.nan, 0]),
    )
    with preserved_data(held):
        held.rows.append(3)
        held.recent.move_to_end("a")
        held.totals += 1
    assert held.rows[:] == [1, 2]
    assert list(held.recent) == ["a", "b"]
    assert held.totals[1] == 0
