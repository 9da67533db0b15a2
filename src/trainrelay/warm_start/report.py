"""What a warm start did with each tensor."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from trainrelay.warm_start import keys
from trainrelay.warm_start.weights import Layout

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ShapeMismatch:
    source: str
    in_file: Shape
    in_model: Shape


@dataclass(frozen=True)
class LoadReport:
    """The keys are the model's, except that `unused` and the values of `loaded` are the file's."""

    loaded: dict[str, str]
    other_shape: dict[str, ShapeMismatch]
    missing: list[str]
    outside: list[str]  # not under warm_start.into
    unused: list[str]
    idle_rules: list[str]
    layout: Layout | None
    allowed: list[str] = field(default_factory=list)  # those of `missing` under allow_missing

    def __str__(self) -> str:
        loaded, shapes = self.loaded, self.other_shape
        moves = Counter(
            keys.differing_prefixes(source, key) for key, source in loaded.items() if source != key
        )
        used = [*loaded.values(), *(mismatch.source for mismatch in shapes.values())]
        renamed = listed(f"{old or '(top)'} -> {new or '(top)'}" for old, new in moves)
        reshaped = listed(
            f"{key} is {list(shape.in_file)} in the file and {list(shape.in_model)} here"
            for key, shape in shapes.items()
        )
        missing = [key for key in self.missing if key not in self.allowed]
        new = grouped(self.allowed, [*loaded, *shapes, *missing])
        lines = [
            ("loaded", len(loaded), grouped(loaded, [*self.missing, *shapes, *self.outside])),
            ("renamed", moves.total(), renamed),
            ("new, as allow_missing expects", len(self.allowed), new),
            ("missing", len(missing), grouped(missing, [*loaded, *shapes, *self.allowed])),
            ("another shape", len(shapes), reshaped),
            ("outside into", len(self.outside), grouped(self.outside, loaded)),
            ("unused", len(self.unused), grouped(self.unused, used)),
            ("idle rename rules", len(self.idle_rules), listed(self.idle_rules)),
        ]
        return "\n".join(f"{label} ({count}): {text}" for label, count, text in lines if count)


def grouped(names: Collection[str], others: Iterable[str]) -> str:
    """`names` by whole sub-modules, and with numbered layers together: `layers.{0..11}.mlp.*`."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for module, inner in keys.group(names, others).items():
        name = inner[0] if len(inner) == 1 else f"{module}.*"
        if found := re.fullmatch(r"(|.*?\.)(\d+)(\..*)", name):
            numbers[found[1], found[3]].append(int(found[2]))
        else:
            numbers[name, ""] = []
    return listed(f"{start}{_span(sorted(each))}{end}" for (start, end), each in numbers.items())


def _span(numbers: list[int]) -> str:
    text = ",".join(map(str, numbers))
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        text = f"{numbers[0]}..{numbers[-1]}"
    return f"{{{text}}}" if len(numbers) > 1 else text


def listed(items: Iterable[str], limit: int = 10) -> str:
    shown = list(items)
    more = f", and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more
