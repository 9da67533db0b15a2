"""Listing a folder of data without the system's own files, and reading text from it."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import xxhash

from trainrelay.errors import DataError
from trainrelay.model_zoo._readers.spelling import to_nfc

CHUNK = 2**16  # characters

# A lone surrogate comes from an emoji that was cut in two, or from bytes that are not UTF-8.
HALF_CHARACTER = re.compile("[\ud800-\udfff]")

_MADE_BY_SYSTEMS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def as_path(given: str | Path) -> Path:
    # With DATA=2024, the recipe hands over a number.
    return Path(str(given)).expanduser()


def list_visible(folder: Path) -> list[Path]:
    """What is in `folder`, in the same order on every file system."""
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise DataError(f"cannot list the folder {folder}: {error.strerror}") from None
    paths = [path for path in paths if path.name not in _MADE_BY_SYSTEMS]
    return sorted(paths, key=lambda path: (to_nfc(path.stem), path.suffix.lower(), path.name))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in list_visible(folder) if path.is_dir()]


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every visible file under `folder`, through links too."""
    real = folder.resolve()
    if real in above:
        raise DataError(f"{folder} links back to {real}, which holds it; remove the link")
    for path in list_visible(folder):
        if path.is_dir():
            yield from walk(path, (*above, real))
        else:
            yield path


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


def json_problem(error: ValueError | RecursionError) -> str:
    """Why Python's JSON parser gave up."""
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    if isinstance(error, RecursionError):
        return "it is nested too deeply; the limit is about 1,000 levels"
    return f"a number is too long; the limit is {sys.get_int_max_str_digits():,} digits"
