"""Interleaved rounds, and what is printed and drawn of them."""

import gc
import math
import time
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

OURS = "trainrelay"

_SCALES = {"ms": 1e3, "MB": 1e-6}


class Target(NamedTuple):
    other: str
    bound: float
    """Of the ratio of `ours` to `other`."""
    ours: str = OURS
    at_least: bool = False


@dataclass
class Result:
    title: str
    unit: str
    samples: dict[str, list[float]]
    """One for each round, in seconds or bytes where the unit is a multiple of those."""
    targets: list[Target] = field(default_factory=list)
    plotted: bool = False

    def scaled(self, name):
        return [value * _SCALES.get(self.unit, 1) for value in self.samples[name]]

    def ratios(self, target):
        """Within each round, so that a slow spell of the machine cancels."""
        pairs = zip(self.samples[target.ours], self.samples[target.other], strict=True)
        return [ours / other if other > 0 else math.inf for ours, other in pairs]

    def holds(self, target):
        ratio = median(self.ratios(target))
        return ratio >= target.bound if target.at_least else ratio <= target.bound

    def __str__(self):
        width = max(map(len, self.samples))
        lines = [f"{self.title}, in {self.unit}"]
        lines += [f"  {name:{width}}  {_spread(self.scaled(name))}" for name in self.samples]
        lines += [
            f"  {'met   ' if self.holds(t) else 'MISSED'} {t.ours} / {t.other} = "
            f"{_spread(self.ratios(t))}, at {'least' if t.at_least else 'most'} {t.bound:g}"
            for t in self.targets
        ]
        return "\n".join(lines)


def interleaved(contestants, rounds, warm_up=1):
    """Each round calls every contestant once, starting with another one each time."""
    names = list(contestants)
    samples = {name: [] for name in names}
    for number in range(-warm_up, rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            gc.collect()
            value = contestants[name]()
            if number >= 0:
                samples[name].append(value)
    return samples


def part(samples, key):
    """One figure, where each call gave a dict of several."""
    return {name: [s[key] for s in seen] for name, seen in samples.items() if key in seen[0]}


def timed(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def plot(results, file):
    from matplotlib.figure import Figure

    heights = [len(each.samples) + 0.5 for each in results]
    figure = Figure((7.5, 0.25 * sum(heights) + 0.55 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for result, axes in zip(results, panels, strict=True):
        for name in reversed(result.samples):
            values = result.scaled(name)
            middle, colour = median(values), "#1f6feb" if OURS in name else "#afb8c1"
            error = [[middle - min(values)], [max(values) - middle]]
            axes.barh(name, middle, xerr=error, color=colour, error_kw={"lw": 0.8})
        axes.set_title(f"{result.title}, in {result.unit}", loc="left", fontsize=9)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def _spread(values):
    numbers = (f"{float(f'{v:.3g}'):g}" for v in (median(values), min(values), max(values)))
    return "{} ({} to {})".format(*numbers) if len(values) > 1 else next(numbers)
