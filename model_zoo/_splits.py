"""Which samples train and which validate."""

import hashlib
import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from trainrelay.errors import DataError, RecipeError

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 12
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")
_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train|training)|(?P<val>val|valid|validation|dev)|(?P<test>test|testing))"
    r"(?:[ _-]?(?:set|data))?",
    re.IGNORECASE,
)


def composed(name: str) -> str:
    """One spelling for a name with accents: macOS stores them apart from their letters."""
    return unicodedata.normalize("NFC", name)


def wording(text: str) -> str:
    """What is the same in texts that differ in case, in spacing, or by an editor's typography."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_AS_TYPED)
    return " ".join(text.casefold().split())


def meaning(name: str) -> str:
    """What is the same in two spellings of one class, such as "Sea lion" and "sea_lion"."""
    seen = "".join(filter(str.isprintable, wording(name)))
    return _BETWEEN_WORDS.sub(" ", seen.strip().rstrip(".,;") or seen)


def spelt_twice(names: Iterable[str]) -> tuple[str, str] | None:
    """Two of `names` that mean one class. Single letters do not: A and a are two things to read."""
    spellings: dict[str, str] = {}
    for name in names:
        if len(name) > 1 and (first := spellings.setdefault(meaning(name), name)) != name:
            return first, name
    return None


def stem(file: str) -> str:
    """What a file is split by. Moving it to another class, or converting it, changes nothing."""
    return composed(PurePosixPath(file).stem)


def held_out(key: str, fraction: float) -> bool:
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8]) < fraction * 2**64


def check_split(source: Path, total: int, held: int, fraction: float) -> None:
    if not 0 < fraction < 1:
        raise RecipeError(f"val_fraction must be above 0 and below 1, not {fraction}")
    if held in (0, total):
        raise DataError(
            f"{source}: val_fraction {fraction} leaves none of its {total} samples for "
            f"{'training' if held else 'validation'}; add samples that are no copies of "
            "these, or change val_fraction"
        )


def split_files(
    source: Path, files: list[str], fraction: float, originals: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """A copy goes where its original goes."""
    train: list[str] = []
    val: list[str] = []
    for file in files:
        (val if held_out(stem(originals[file]), fraction) else train).append(file)
    check_split(source, len(files), len(val), fraction)
    return train, val


def ready_made(paths: Iterable[Path]) -> list[Path]:
    """Those of `paths` that are named as a split: training, then validation if there is one."""
    named: dict[str | None, list[Path]] = defaultdict(list)
    for path in paths:
        match = _SPLIT_NAME.fullmatch(path.name if path.is_dir() else path.stem)
        named[match.lastgroup if match else None].append(path)
    train, val, others = named["train"], named["val"], named[None]
    # Beside only bus/ and car/, train/ is a class.
    if not train or (others and not val and not named["test"]):
        return []
    for found in (train, val):
        if len(found) > 1:
            raise DataError(f"{found[0]} and {found[1]} name the same split; keep one of them")
    return train + val


def announce(source: Path, classes: list[str], train: int, val: int) -> None:
    """A wrong folder or column may be valid data. Then only its classes give it away."""
    shown = ", ".join(map(repr, classes[:_CLASSES_SHOWN]))
    more = ", ..." if classes[_CLASSES_SHOWN:] else ""
    counts = f"{train} samples to train and {val} to validate, in {len(classes)} classes"
    log.info("%s: %s: %s%s", source, counts, shown, more)


def warn_of_overlap(source: Path, count: int, example: str) -> None:
    """A ready-made split is its maker's choice, and figures published for it rest on all of it."""
    log.warning(
        "%s: %d validation samples are also in training, such as %s. The ready-made split is kept, "
        "so its figures are too good",
        source,
        count,
        example,
    )


class ListDigest:
    """The `digest` of a list that is too long to hold: it is given an item at a time."""

    def __init__(self, before: str = "") -> None:
        self._hash = hashlib.sha256(f"{before}[".encode())
        self._separator = ""

    def add(self, item: Any) -> None:
        self._hash.update(f"{self._separator}{json.dumps(item)}".encode())
        self._separator = ", "

    def finish(self, after: str = "") -> str:
        self._hash.update(f"]{after}".encode())
        return self._hash.hexdigest()


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
