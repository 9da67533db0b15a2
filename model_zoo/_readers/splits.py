"""Which samples train and which validate, and the digests that pin them."""

import hashlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from trainrelay.disk.listing import list_visible
from trainrelay.errors import DataError, RecipeError
from trainrelay.model_zoo._readers.spelling import to_nfc

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 12
_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train|training)|(?P<val>val|valid|validation|dev)|(?P<test>test|testing))"
    r"(?:[ _-]?(?:set|data))?",
    re.IGNORECASE,
)


def stem(file: str) -> str:
    """What a file is split by. Moving it to another class, or converting it, changes nothing."""
    return to_nfc(PurePosixPath(file).stem)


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


def find_ready_made(paths: Iterable[Path]) -> list[Path]:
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


def find_tables(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The file `path`, or the training and the validation table of that folder."""
    if not path.is_dir():
        return [path]
    if files := find_ready_made(p for p in list_visible(path) if p.suffix.lower() in suffixes):
        return files
    expected = f"train.csv and val.csv (or {', '.join(e for e in suffixes if e != '.csv')})"
    raise DataError(f"{path} is a folder, but not one of {expected}; name the file itself")


def describe(source: Path, classes: list[str], train: int, val: int) -> dict[str, Any]:
    """Log what `prepare` found, and return the part of its result that is about the classes.

    A wrong folder or column may still be valid data, and then only its classes give it away.
    """
    shown = ", ".join(map(repr, classes[:_CLASSES_SHOWN]))
    more = ", ..." if classes[_CLASSES_SHOWN:] else ""
    counts = f"{train} samples to train and {val} to validate, in {len(classes)} classes"
    log.info("%s: %s: %s%s", source, counts, shown, more)
    return {"classes": classes, "num_classes": len(classes)}


def warn_of_overlap(source: Path, count: int, example: str) -> None:
    """The overlap stays, because figures that were published for the split include it."""
    problem = f"{count} validation samples are also in training, such as {example}"
    kept = "The ready-made split is kept, so its figures are too good"
    log.warning("%s: %s. %s", source, problem, kept)


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def digest_each(items: Iterable[Any], before: str = "[", after: str = "]") -> str:
    """The `digest` of a list that is too long to hold."""
    found = hashlib.sha256(before.encode())
    for at, item in enumerate(items):
        found.update(f"{', ' if at else ''}{json.dumps(item)}".encode())
    found.update(after.encode())
    return found.hexdigest()
