"""A comparison as sentences and tables of plain text, for the terminal and for Prefect's page."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trainrelay.artifact.schema import Metrics


class ReportPart(NamedTuple):
    text: str
    table: list[list[str]]
    """Its first row is the heading. It may have no rows at all."""


def describe(
    comparison: Mapping[str, Any],
    versions: tuple[int, int | None],
    figures: tuple[Metrics, Metrics],
) -> list[ReportPart]:
    """`comparison` is what `comparison_of` gives. In each pair the challenger comes first."""
    heads = f"version {versions[0]}", f"version {versions[1]}, to beat"
    scored = {head: own for head, own in zip(heads, figures, strict=True) if own}
    rows = [[name, *(_number(own.get(name)) for own in scored.values())] for name in figures[0]]
    sections = [ReportPart(_gain(comparison), [["figure", *scored], *rows] if rows else [])]
    if notes := comparison.get("notes"):
        sections.append(ReportPart(" ".join(notes), []))
    names = [f"version {each}" for each in versions]
    if "slices" in comparison:
        sections.append(_slices(comparison, names))
    if wrong := comparison.get("newly_wrong"):
        keys = ["row", "truth", "challenger", "champion"]
        keys += ["fields"] if any(each["fields"] for each in wrong) else []
        table = [["row", "truth", *names, "fields"][: len(keys)]]
        table += [[str(each[key]) for key in keys] for each in wrong]
        sections.append(
            ReportPart(f"Rows that {names[0]} newly gets wrong, the worst first:", table)
        )
    return sections


def _gain(comparison: Mapping[str, Any]) -> str:
    if comparison.get("gain") is None or comparison.get("rows") is None:
        return ""
    metric, rows = comparison["monitor"]["metric"], comparison["rows"]
    text = f"The gain in {metric} is {comparison['gain']:+.3g} on {rows:,} rows"
    if (interval := comparison["gain_interval"]) is None:
        return f"{text}. It has no interval: {comparison['no_interval']}."
    sure = f"each end holds with {100 * comparison['confidence']:.10g}% confidence"
    return f"{text}, with an interval from {interval[0]:+.3g} to {interval[1]:+.3g} ({sure})."


def _slices(comparison: Mapping[str, Any], names: list[str]) -> ReportPart:
    counts = comparison["slice_counts"]
    text = f"Slices: {counts['judged']} judged, {counts['undefined']} undefined"
    text += f" and {counts['too_small']} too small."
    table = [
        [
            f"{each['by']}: {'(missing)' if each['value'] is None else each['value']}",
            f"{each['rows']:,}",
            *(_number(each[key], "undefined", 4) for key in ("challenger", "champion")),
            ""
            if each["gain"] is None
            else f"{each['gain']:+.3g}" + ", declines" * each["declines"],
        ]
        for each in comparison["slices"]
    ]
    if not table:
        return ReportPart(text, [])
    return ReportPart(f"{text} These moved most:", [["slice", "rows", *names, "gain"], *table])


def _number(value: float | None, missing: str = "none", digits: int = 6) -> str:
    return missing if value is None else f"{value:.{digits}g}"
