"""Reading a folder of data, with errors that name the file."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import xxhash

from trainrelay.disk.listing import list_visible
from trainrelay.errors import DataError

CHUNK = 2**16  # characters

# A lone surrogate comes from an emoji that was cut in two, or from bytes that are not UTF-8.
HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def as_path(given: str | Path) -> Path:
    # With DATA=2024, the recipe hands over a number.
    return Path(str(given)).expanduser()


def subfolders(folder: Path) -> list[Path]:
    return [path for path in list_visible(folder) if path.is_dir()]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's errors into ones that name `path`."""
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise DataError(
            f"{path} does not fit in this machine's memory; use a part of it, or a larger machine"
        ) from None


def digest_files(paths: Iterable[Path]) -> str:
    """Of what the files hold, in this order. Their names and times do not count."""
    found = hashlib.sha256()
    for path in paths:
        own = xxhash.xxh3_128()
        with reading(path), path.open("rb") as file:
            while block := file.read(1 << 20):
                own.update(block)
        found.update(own.digest())
    return found.hexdigest()


def check_size(path: Path, gigabytes: int, kind: str) -> None:
    with reading(path):
        size = path.stat().st_size
    if size > gigabytes * 10**9:
        raise DataError(
            f"{path} is too large: it has {size / 10**9:.1f} GB, and the limit for {kind} is "
            f"{gigabytes} GB; use a part of it, or a data set of your own that streams it"
        )


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    try:
        with reading(path), path.open(encoding="utf-8-sig", errors=errors) as file:
            yield file
    except UnicodeDecodeError:
        line = 1
        with open_text(path, "surrogateescape") as file:
            while (chunk := file.read(CHUNK)) and not HALF_CHARACTER.search(chunk):
                line += chunk.count("\n")
        line += HALF_CHARACTER.split(chunk, 1)[0].count("\n")
        raise DataError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
