import random

import numpy as np
import pytest
import torch

from trainrelay.reproducibility.seeding import reseed, seed_for


@pytest.mark.parametrize("position", [(), (7,), (0, np.int64(12), 3)])
def test_each_library_gets_the_seed_that_seed_for_gives(position):
    reseed(5, "load 100%", *position)
    python, numpy, ours = (
        seed_for(5, "load 100%", name, *position) for name in ("python", "numpy", "torch")
    )
    assert random.random() == random.Random(python).random()
    assert np.random.random() == np.random.RandomState(numpy).random()
    assert torch.initial_seed() == ours
