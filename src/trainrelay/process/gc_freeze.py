"""Speeds up heavy imports, during which the garbage collector would scan every object often."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_frozen() -> Iterator[None]:
    """What exists at the end is never collected. It is for trainrelay's own processes only."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # a forked child's first collection would also copy every page
        gc.enable()
