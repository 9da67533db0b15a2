"""Draws curves as one picture. Prefect's pages show pictures, but draw no charts."""

import base64
import math
import statistics
from collections.abc import Mapping, Sequence
from html import escape

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT, _COLUMNS = 360, 210, 3
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 344, 36, 180
_MAX_POINTS = 300


def render_curves(curves: Mapping[str, Points]) -> str:
    """A `data:` address of an SVG with one panel for each curve. No curve may be empty."""
    width = _WIDTH * min(len(curves), _COLUMNS)
    height = _HEIGHT * math.ceil(len(curves) / _COLUMNS)
    panels = "".join(
        f'<g transform="translate({n % _COLUMNS * _WIDTH},{n // _COLUMNS * _HEIGHT})">'
        f"{_panel(name, points)}</g>"
        for n, (name, points) in enumerate(curves.items())
    )
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#334155">'
        f'<rect width="100%" height="100%" fill="white"/>{panels}</svg>'
    )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _panel(name: str, points: Points) -> str:
    first, (last, newest) = points[0][0], points[-1]
    shown = _downsample(points)
    low, high = min(y for _, y in shown), max(y for _, y in shown)
    places = [
        (_scale(x, first, last, _LEFT, _RIGHT), _scale(y, low, high, _BOTTOM, _TOP))
        for x, y in shown
    ]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    return (
        f'<text x="{_LEFT}" y="22" font-size="14" font-weight="bold">'
        f"{escape(name[:28])}: {newest:.4g}</text>"
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#cbd5e1"/>'
        f'<polyline points="{line}" fill="none" stroke="#2563eb" stroke-width="1.5"/>'
        f'<circle cx="{places[-1][0]:.1f}" cy="{places[-1][1]:.1f}" r="3" fill="#2563eb"/>'
        f'<text x="{_LEFT}" y="{_BOTTOM + 16}">{first:.0f}</text><g text-anchor="end">'
        f'<text x="{_RIGHT}" y="{_BOTTOM + 16}">step {last:.0f}</text>'
        f'<text x="{_LEFT - 5}" y="{_TOP + 6}">{high:.3g}</text>'
        f'<text x="{_LEFT - 5}" y="{_BOTTOM}">{low:.3g}</text></g>'
    )


def _downsample(points: Points) -> Points:
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], statistics.mean(y for _, y in group)) for group in groups]


def _scale(value: float, low: float, high: float, start: float, end: float) -> float:
    return start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)
