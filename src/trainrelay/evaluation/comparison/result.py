"""What a comparison of two versions on the same rows has found, as plain data."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

DEFAULT_CONFIDENCE = 0.95
# A decision is stored in a tag, which is small.
_MOST_DEFINED, _MOST_UNDEFINED = 10, 3
_LONGEST_TEXT = 60


class CannotCompare(Exception):
    """Its text says why there is no interval, and completes a decision's reason."""


@dataclass(frozen=True)
class Slice:
    """The rows that share one value of a field. Its figures are None where they are undefined."""

    by: str
    value: str | None
    rows: int
    challenger: float | None = None
    champion: float | None = None
    gain: float | None = None
    declines: bool = False


@dataclass(frozen=True)
class WrongRow:
    """A row that the challenger gets wrong and the champion does not, or much less."""

    row: int
    truth: str
    champion: str
    challenger: str
    fields: str | None = None
    """The start of the raw row, if the data set has raw rows."""


@dataclass(frozen=True)
class Comparison:
    rows: int
    confidence: float = DEFAULT_CONFIDENCE
    margin: float | None = None
    """The interval reaches this far to either side of the gain."""
    problem: str | None = None
    """Why there is no margin."""
    slices: Sequence[Slice] | None = None
    """Those with enough rows: first the ones that decline, then the ones that moved most."""
    small_slices: int = 0
    newly_wrong: Sequence[WrongRow] = ()
    notes: Sequence[str] = ()
    """Sentences that a reader of the figures needs."""

    KEYS: ClassVar = ("confidence", "no_interval", "slices", "slice_counts", "newly_wrong", "notes")
    """What `as_json` may give beside the interval and the rows."""

    def as_json(self, gain: float) -> dict[str, Any]:
        found: dict[str, Any] = {"rows": self.rows, "confidence": self.confidence}
        if self.margin is None:
            found |= {"gain_interval": None, "no_interval": self.problem}
        else:
            found["gain_interval"] = [gain - self.margin, gain + self.margin]
        if self.slices is not None:
            defined = [each for each in self.slices if each.gain is not None]
            undefined = [each for each in self.slices if each.gain is None]
            shown = defined[:_MOST_DEFINED] + undefined[:_MOST_UNDEFINED]
            found["slices"] = list(map(asdict, shown))
            found["slice_counts"] = {
                "judged": len(defined),
                "undefined": len(undefined),
                "too_small": self.small_slices,
            }
        if self.notes:
            found["notes"] = list(self.notes)
        return found | {"newly_wrong": list(map(asdict, self.newly_wrong))}


def shorten(text: str, limit: int = _LONGEST_TEXT) -> str:
    """One printable line, which any store can hold."""
    line = "".join(each if each.isprintable() else " " for each in text[:limit])
    return line if len(text) <= limit else f"{line[:-3]}..."
