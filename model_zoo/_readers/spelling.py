"""When two texts, or two names of classes, are the same but for their spelling."""

import re
import unicodedata
from collections.abc import Iterable

_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")


def to_nfc(name: str) -> str:
    """One spelling for a name with accents: macOS stores them apart from their letters."""
    return unicodedata.normalize("NFC", name)


def text_key(text: str) -> str:
    """Equal for texts that differ only in case, in spacing, or in curly quotes and dashes."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_AS_TYPED)
    return " ".join(text.casefold().split())


def class_key(name: str) -> str:
    """Equal for two spellings of one class, such as "Sea lion" and "sea_lion"."""
    seen = "".join(filter(str.isprintable, text_key(name)))
    return _BETWEEN_WORDS.sub(" ", seen.strip().rstrip(".,;") or seen)


def find_two_spellings(names: Iterable[str]) -> tuple[str, str] | None:
    """Two of `names` that mean one class. Single letters never do, as in reading handwriting."""
    spellings: dict[str, str] = {}
    for name in names:
        if len(name) > 1 and (first := spellings.setdefault(class_key(name), name)) != name:
            return first, name
    return None
