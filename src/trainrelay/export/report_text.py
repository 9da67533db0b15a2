"""The gate's report, for people."""

import re
from typing import Any

from trainrelay.artifact.schema import CandidateReport, GateReport, Optimized, ProcessorInfo
from trainrelay.recipe.sections.promote import BITS_PER_BYTE


def summary(report: GateReport) -> str:
    """One line for a file that passed, and the whole story for one that did not."""
    what = f"{report['format']} export of step {report['step']}"
    if report["passed"]:
        error = max(each or 0.0 for each in report["errors"].values())
        rows = f"{'the first ' if report['capped'] else ''}{report['rows']} rows"
        line = f"{what} matches PyTorch on {rows} (largest error {error:.1e}, {report['provider']})"
        line += ", from raw rows through its processor too" if "processor" in report else ""
        outcome = [_what_ships(report)] if "optimization" in report else []
        return "; ".join([line, *outcome, *report["notes"]])
    return "\n".join([f"the {what} was refused", *(f"  {line}" for line in _refusals(report))])


def markdown(report: GateReport) -> str:
    verdict = "passed" if report["passed"] else "refused"
    capped = ", capped: the other rows were not checked" if report["capped"] else ""
    facts = {
        "exporter": report["exporter"],
        "provider": report["provider"],
        "file size": report["bytes"] and f"{report['bytes'] / 1e6:.3g} MB",
        "rows checked": f"{report['rows']}{capped}",
        "processor": "processor" in report and describe_processor(report["processor"]),
        "batch sizes": ", ".join(map(str, report["batch_sizes"])),
        "input shapes": report["shapes"],
        "sizes checked": ", ".join(
            f"{axis} {low} to {high}" for axis, (low, high) in report["checked_sizes"].items()
        ),
    }
    both = {
        name: [value, report["metrics"]["export"].get(name)]
        for name, value in report["metrics"].get("pytorch", {}).items()
    }
    if latency := report["latency_ms"]:
        both["latency at batch 1, ms"] = [latency["pytorch"], latency["export"]]
    errors = {name: [error, report["tolerance"]] for name, error in report["errors"].items()}
    refusals = "\n".join(f"    {line}" for each in _refusals(report) for line in each.splitlines())
    sections = [
        f"# {report['format']} export of step {report['step']}: {verdict}",
        _table(["", ""], {name: [value] for name, value in facts.items() if value}),
        _table(["output", "largest relative error", "allowed"], errors),
        _table(["", "PyTorch", "full precision" if "optimized" in report else "export"], both),
        *map(escape_markdown, report["notes"]),
        *(_optimization(report) if "optimization" in report else []),
        refusals and f"## Files that were refused\n\n{refusals}",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def describe_processor(processor: ProcessorInfo) -> str:
    names = [list(processor["fields"]), processor["prediction_fields"]]
    takes, gives = (", ".join(each[:8]) + (", ..." if each[8:] else "") for each in names)
    return f"takes {takes}; gives {gives}"


def describe_optimized(optimized: Optimized) -> str:
    method, speedup, ratio = optimized["method"], optimized["speedup"], optimized["size_ratio"]
    return f"{method} at {speedup:.2f} times the speed and {ratio:.0%} of the size"


def _what_ships(report: GateReport) -> str:
    search = report["optimization"]
    [shipped] = [each for each in search["candidates"] if each["ships"]]
    if "optimized" not in report:
        return f"it ships in full precision, since {shipped['reason']}"
    interval = "no interval"
    if ends := search["drop_interval"]:
        interval = f"95% interval {ends[0]:.3g} to {ends[1]:.3g}"
    changed = "answers changed"
    if (texts := shipped["metrics"].get("changed_texts")) is not None:
        changed = f"generated tokens changed, in {texts:.0%} of the texts"
    return (
        f"it ships as {describe_optimized(report['optimized'])}, with a drop in {search['metric']} "
        f"of {shipped['metric_drop']:.3g} ({interval}) and {shipped['changed_answers']:.2%} of the "
        f"{changed}"
    )


def _optimization(report: GateReport) -> list[str]:
    search, rows = report["optimization"], {}
    for each in search["candidates"]:
        kept = len(each["full_precision_layers"])
        name = each["method"] + (f", but for {kept} of its layers" if kept else "")
        rows[name] = _candidate_cells(each, search["metric"])
    changed = "tokens changed" if search["metric"] == BITS_PER_BYTE else "answers changed"
    heads = ["file", "MB", "ms", "speedup", escape_markdown(search["metric"]), "drop"]
    paragraphs = [
        f"With the goal {search['goal']} and a max_drop of {search['max_drop']:g}, "
        f"{_what_ships(report)}. The checks above are those of the full-precision file.",
        f"Times are for one row on {search['hardware']} (threads: {search['threads']}). The search "
        f"took {search['seconds']:.3g} s, and {len(search['trials'])} of its "
        f"{search['max_trials']} trials with layers left in full precision.",
        *(
            f"{each['method']} leaves in full precision: {', '.join(each['full_precision_layers'])}"
            for each in search["candidates"]
            if each["full_precision_layers"]
        ),
    ]
    first, *others = (escape_markdown(each).replace("&#37;", "%") for each in paragraphs)
    return ["## Optimization", first, _table([*heads, changed, "verdict"], rows), *others]


def _candidate_cells(candidate: CandidateReport, metric: str) -> list[str]:
    size, changed = candidate["bytes"], candidate["changed_answers"]
    figures = [size and size / 1e6, candidate["latency_ms"], candidate["speedup"]]
    figures += [candidate["metrics"].get(metric), candidate["metric_drop"], changed]
    verdict = f"{'ships: ' if candidate['ships'] else ''}{candidate['reason']}"
    return [*("" if each is None else f"{each:.4g}" for each in figures), verdict]


def escape_markdown(text: str) -> str:
    """`text` with nothing left in it that Markdown or HTML would act on."""
    return re.sub(r"[^\w ,.:;()/=-]|(?<!\w)_|_(?!\w)", lambda match: f"&#{ord(match[0])};", text)


def _refusals(report: GateReport) -> list[str]:
    lines = []
    for refusal in report["refusals"]:
        lines.append(f"{refusal['exporter'] or 'every exporter'}: {refusal['problem']}")
        if refusal["diverges_at"]:
            lines.append(f"  first diverges at {refusal['diverges_at']}")
    advice = dict.fromkeys(each["advice"] for each in report["refusals"] if each["advice"])
    if lines and not report["passed"]:
        fallback = ["Rewrite what the exporters name, or swap it out in export.prepare"]
        lines += [f"{each}." for each in advice or fallback]
    return lines


def _table(heads: list[str], rows: dict[str, list[Any]]) -> str:
    if not rows:
        return ""
    lines = [heads, ["---"] * len(heads)]
    lines += [[escape_markdown(name), *map(_cell, values)] for name, values in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if value is None:
        return "not finite"
    return f"{value:.6g}" if isinstance(value, float) else escape_markdown(str(value))
