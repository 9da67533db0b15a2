"""What the warm-start tests do again and again."""

import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.load import load_into
from trainrelay.warm_start.readers.dispatch import read
from trainrelay.warm_start.sources.file import fetch, pin

FIXTURES = Path(__file__).parent / "fixtures"
OLD, NEW = (safetensors.torch.save({"a": torch.tensor(value)}) for value in (1.0, 2.0))
INDEX = json.dumps({"weight_map": {"a": "part-1.safetensors"}}).encode()


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def value(section, pinned=None):
    return read(fetch(section, pinned or pin(section)), section).tensors["a"].item()


def settings(source="unused", **keys):
    return WarmStartConfig.model_validate({"from": str(source), **keys})


def start(model, source, **keys):
    """A warm start from end to end."""
    section = settings(source, **keys)
    weights = read(fetch(section, pin(section)), section)
    return weights, load_into(model, weights, section)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def expected(library):
    """The inputs and outputs that `library` recorded when it wrote its fixtures."""
    with np.load(FIXTURES / library / "expected.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
