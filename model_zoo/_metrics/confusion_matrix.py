"""Which classes a classifier takes for which, as a picture."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from torch import Tensor

MAX_CLASSES = 24

_MAX_NAME = 36
_CELL, _MARGIN, _HEADING, _LETTER = 40, 16, 64, 8  # pixels
_RIGHT, _WRONG = "#2563eb", "#dc2626"


class ConfusionMatrix:
    """`read` turns a model's outputs and their batch into logits (rows, classes) and labels."""

    def __init__(self, read: Callable[[Any, Any], tuple[Tensor, Tensor]]) -> None:
        self._read, self._size = read, 0
        self.counts: Counter[tuple[int, int]] = Counter()
        """How many rows have each pair of a true and a predicted class."""

    def update(self, outputs: Any, batch: Any) -> None:
        logits, labels = self._read(outputs, batch)
        size = logits.shape[1]
        self._size = max(self._size, size)
        pairs, counts = (labels * size + logits.argmax(1)).unique(return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            self.counts[divmod(pair, size)] += count

    def svg(self, classes: Sequence[Any] | None) -> str:
        """`classes` names the outputs. With many, only those that are confused most are drawn."""
        fits = isinstance(classes, list | tuple) and len(classes) == self._size
        all_names = classes if classes and fits else range(self._size)
        shown = self._choose_classes()
        names = [_printable(str(all_names[index])) for index in shown]
        places = {index: place for place, index in enumerate(shown)}
        columns = names + ["(other)"] * (len(shown) < self._size)
        rows = [[0] * len(columns) for _ in shown]
        for (label, predicted), count in self.counts.items():
            if label in places:
                rows[places[label]][places.get(predicted, -1)] += count
        right = sum(count for (label, guess), count in self.counts.items() if label == guess)
        summary = f"{right:,} of {self.counts.total():,} right"
        if len(shown) < self._size:
            summary += f". These {len(shown)} of {self._size:,} classes are confused most"
        return _draw(rows, names, columns, summary)

    def _choose_classes(self) -> list[int]:
        if self._size <= MAX_CLASSES:
            return list(range(self._size))
        counts = self.counts
        worst_first = sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair], pair))
        return sorted([*dict.fromkeys(each for pair in worst_first for each in pair)][:MAX_CLASSES])


def _draw(rows: list[list[int]], names: list[str], columns: list[str], summary: str) -> str:
    longest = max(map(_width, columns), default=0)
    largest = max((count for row in rows for count in row), default=0)
    cell = max(_CELL, _width(str(largest)) + _LETTER)
    left, top = 2 * _MARGIN + longest + _LETTER, _HEADING + 2 * _MARGIN + longest
    width = max(left + cell * len(columns), _MARGIN + _width(summary), 320) + _MARGIN
    height = top + _CELL * len(rows) + _MARGIN
    parts = [
        f'<text x="{_MARGIN}" y="28" font-size="16" font-weight="bold">Confusion matrix</text>',
        f'<text x="{_MARGIN}" y="48">{summary}</text>',
        f'<text x="{left}" y="{_HEADING + 12}" font-weight="bold">predicted</text>',
        f'<text transform="translate({_MARGIN + 6},{top}) rotate(-90)" text-anchor="end" '
        'font-weight="bold">true</text>',
    ]
    for column, name in enumerate(columns):
        place = f"translate({left + cell * column + cell // 2 + 4},{top - 6}) rotate(-90)"
        parts.append(f'<text transform="{place}">{escape(name)}</text>')
    for row, (name, counts) in enumerate(zip(names, rows, strict=True)):
        y, total = top + _CELL * row, sum(counts) or 1
        parts.append(f'<text x="{left - 6}" y="{y + 25}" text-anchor="end">{escape(name)}</text>')
        for column, count in enumerate(counts):
            color = _RIGHT if row == column else _WRONG
            parts.append(_cell(left + cell * column, y, cell, count, count / total, color))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#0f172a">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>'
    )


def _cell(x: int, y: int, width: int, count: int, share: float, color: str) -> str:
    """It is shaded by its share of its row, so that rare classes show as well as common ones."""
    shade = share**0.5
    box = f'<rect x="{x}" y="{y}" width="{width}" height="{_CELL}" stroke="#e2e8f0" '
    box += f'fill="{color}" fill-opacity="{shade:.2f}"/>'
    ink = ' fill="white"' if shade > 0.7 else ""
    text = f'<text x="{x + width // 2}" y="{y + 25}" text-anchor="middle"{ink}>{count}</text>'
    return box + text if count else box


def _printable(name: str) -> str:
    """XML allows no control character. A long name keeps both ends, where it may differ."""
    name, half = "".join(each if each.isprintable() else " " for each in name), _MAX_NAME // 2
    return name if len(name) <= _MAX_NAME else f"{name[:half]}…{name[1 - half :]}"


def _width(text: str) -> int:
    """About the most that it takes. The viewer chooses the font."""
    is_wide = [unicodedata.east_asian_width(each) in "WF" for each in text]
    return _LETTER * (len(text) + sum(is_wide)) + 2 * sum(map(str.isupper, text))
