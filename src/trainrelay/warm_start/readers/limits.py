"""How much a weights file may ask for. Each limit is far above what real models need."""

from collections.abc import Iterable
from pathlib import Path

import psutil

from trainrelay.errors import DataError

MAX_DEPTH = 100
MAX_DIGITS = 100
MAX_INDEX_BYTES = 64 << 20
MAX_INDEX_CONTAINERS = 1_000_000
MAX_REPEATED_VALUES = 10_000_000
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 1 << 30


def exceeded(file: Path | str, how: str) -> DataError:
    return DataError(
        f"refused {file}: {how}. Check warm_start.from; if it is the right file, save only the "
        "model's tensors, as safetensors, and start from those"
    )


def too_deep(file: Path) -> DataError:
    return exceeded(file, f"it is nested deeper than the limit of {MAX_DEPTH} levels")


def check_depth(file: Path, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(file)


def check_repeats(file: Path, count: int) -> None:
    if count > MAX_REPEATED_VALUES:
        limit = f"the limit of {MAX_REPEATED_VALUES:,} values"
        raise exceeded(file, f"its shared lists, tuples or dicts repeat more than {limit}")


def check_fits_in_memory(file: Path | str, size: int) -> None:
    if size > (memory := psutil.virtual_memory().total + psutil.swap_memory().total):
        limit = f"the limit is this machine's memory of {memory / 1e9:.3g} GB"
        raise exceeded(file, f"its {size / 1e9:.3g} GB would be read whole, and {limit}")


def check_unpacked(file: Path, size: int, shards: Iterable[Path] = ()) -> None:
    """Compression, views and declared shapes all let a small file stand for large tensors."""
    stored = sum(each.stat().st_size for each in (file, *shards))
    if size > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * stored):
        raise exceeded(
            file,
            f"its {stored:,} bytes unpack to {size / 1e9:.3g} GB or more, over the limit of "
            f"{MAX_EXPANSION} times a file's size, or {ALWAYS_ALLOWED_BYTES >> 30} GiB",
        )
