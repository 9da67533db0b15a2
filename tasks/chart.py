"""Draws curves as one picture. Prefect's pages show pictures, but draw no charts."""

import base64
import math
import statistics
from collections.abc import Mapping, Sequence
from html import escape

Points = Sequence[tuple[float, float]]

# Prefect scales a picture to the width of its text, which is about 580 pixels on any large screen.
_WIDTH, _HEIGHT, _COLUMNS = 290, 200, 2
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 278, 54, 170
_FONT_SIZE, _LONGEST_TITLE = 13, 30
_MAX_POINTS = 300
_BLUE, _ORANGE = "#2563eb", "#c2410c"


def render_curves(curves: Mapping[str, Points], best: int | None = None) -> str:
    """An SVG with one panel for each curve, which marks the step `best`. No curve may be empty."""
    width, height = _WIDTH * _COLUMNS, _HEIGHT * math.ceil(len(curves) / _COLUMNS)
    steps = [points[end][0] for points in curves.values() for end in (0, -1)]
    panels = "".join(
        f'<g transform="translate({n % _COLUMNS * _WIDTH},{n // _COLUMNS * _HEIGHT})">'
        f"{_panel(name, points, min(steps), max(steps), best)}</g>"
        for n, (name, points) in enumerate(curves.items())
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="{_FONT_SIZE}" '
        f'fill="#334155"><rect width="100%" height="100%" fill="white"/>{panels}</svg>'
    )


def as_address(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _panel(name: str, points: Points, first: float, last: float, best: int | None) -> str:
    at_best = dict(points).get(best) if best is not None and name.startswith("val/") else None
    shown = _downsample(points)
    values = [y for _, y in shown] + ([] if at_best is None else [at_best])
    # From 0, a steady speed does not look like a wild one.
    low, high = 0 if name.startswith("system/") else min(values), max(values)

    def place(step: float, value: float) -> tuple[float, float]:
        x, y = _scale(step, first, last, _LEFT, _RIGHT), _scale(value, low, high, _BOTTOM, _TOP)
        return round(x, 1), round(y, 1)

    mark, note = "", f"last {_number(points[-1][1])}"
    if best is not None and first <= best <= last:
        mark = f'<path d="M{place(best, low)[0]} {_TOP}V{_BOTTOM}" stroke="{_ORANGE}" '
        mark += 'stroke-dasharray="4 3"/>'
    if best is not None and at_best is not None:
        mark += _dot(*place(best, at_best), _ORANGE)
        note = f'<tspan fill="{_ORANGE}">{_number(at_best)} at best step {best}</tspan>, {note}'
    line = " ".join("{},{}".format(*place(x, y)) for x, y in shown)
    title = name if len(name) <= _LONGEST_TITLE else f"{name[: _LONGEST_TITLE - 1]}…"
    return (
        f'<text x="10" y="22" font-size="14" font-weight="bold">{escape(title)}</text>'
        f'<text x="10" y="40">{note}</text>'
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#cbd5e1"/>'
        f'<polyline points="{line}" fill="none" stroke="{_BLUE}" stroke-width="1.5"/>'
        f"{_dot(*place(*shown[-1]), _BLUE)}{mark}"
        f'<text x="{_LEFT}" y="{_BOTTOM + 18}">{first:.0f}</text><g text-anchor="end">'
        f'<text x="{_RIGHT}" y="{_BOTTOM + 18}">step {last:.0f}</text>'
        f'<text x="{_LEFT - 5}" y="{_TOP + 8}">{_number(high, 3)}</text>'
        f'<text x="{_LEFT - 5}" y="{_BOTTOM}">{_number(low, 3)}</text></g>'
    )


def _dot(x: float, y: float, color: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="3.5" fill="{color}"/>'


def _number(value: float, digits: int = 4) -> str:
    if 100 <= abs(value) < 1e6:
        return f"{value:.0f}"
    return f"{value:.{digits}g}" if 0.01 <= abs(value) < 100 or not value else f"{value:.1e}"


def _downsample(points: Points) -> Points:
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], statistics.mean(y for _, y in group)) for group in groups]


def _scale(value: float, low: float, high: float, start: float, end: float) -> float:
    return start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)
