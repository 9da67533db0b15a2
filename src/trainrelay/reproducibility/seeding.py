"""Randomness as a function of position, so that there is no generator state to lose."""

import hashlib
import random

import numpy as np
import torch


def seed_for(seed: int, purpose: str, library: str, *position: int) -> int:
    """A 32-bit seed for each library, since torch and NumPy draw the same numbers from one."""
    return _hashed(" ".join(map(str, (seed, purpose, library, *position))))


def reseed(seed: int, purpose: str, *position: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    # As `seed_for`, with the shared text made once, because every step comes here twice.
    start, end = f"{seed} {purpose}", " %s" * len(position) % position
    random.seed(_hashed(f"{start} python{end}"))
    np.random.seed(_hashed(f"{start} numpy{end}"))
    torch_seed = _hashed(f"{start} torch{end}")
    # torch.manual_seed formats a stack trace for every backend that is not initialised.
    torch.default_generator.manual_seed(torch_seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(torch_seed)


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), "little")
