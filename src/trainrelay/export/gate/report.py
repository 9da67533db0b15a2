"""Gathers what the gate has found into the report that is stored."""

from typing import Any

from trainrelay.artifact.schema import GateReport, Optimized, Refusal
from trainrelay.checkpoint.format.manifest import finite
from trainrelay.export.exporter_search import ExporterResult
from trainrelay.export.formats.base import ExportFormat
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.local_paths import without_paths


def create_report(
    format: ExportFormat, step: int, results: list[ExporterResult], matches_training: bool
) -> GateReport:
    """Its figures are those of the file that passed, or else of the first that was compared."""
    passed = results[-1].refusal is None
    shown = results[-1] if passed else next((r for r in results if r.findings), results[-1])
    found = shown.findings or GateFindings({})
    excuses = [f"in {count} comparisons the outputs {how}" for how, count in found.excuses.items()]
    refusals = [
        Refusal(exporter=name, problem=why.problem, diverges_at=why.diverges_at, advice=why.advice)
        for name, why, _ in results
        if why
    ]
    return GateReport(
        format=format.spec.name,
        step=step,
        tolerance=format.tolerance,
        provider=format.provider,
        passed=passed,
        exporter=shown.exporter if passed else None,
        file=format.spec.file if passed else None,
        bytes=None,
        files={},
        errors=finite(found.errors),
        metrics={side: finite(values) for side, values in found.metrics.items()},
        latency_ms=found.latency_ms,
        rows=found.rows,
        capped=found.capped,
        batch_sizes=sorted(found.batch_sizes),
        shapes=len(found.shapes),
        checked_sizes={name: list(sizes) for name, sizes in found.sizes.items()},
        # A version ships with its report, and libraries put paths in their errors.
        notes=without_paths([*sorted(found.notes), *excuses]),
        refusals=without_paths(refusals),
        matches_training=matches_training,
        rebuilt_metrics=None,
    )


def note_optimized(report: GateReport) -> dict[str, Any]:
    """If a candidate ships, the report gets its figures. Returns those for metadata.json."""
    if "optimization" not in report:
        return {}
    full, *others = report["optimization"]["candidates"]
    if (winner := next((each for each in others if each["ships"]), None)) is None:
        return {}
    report["optimized"] = Optimized(
        method=winner["method"],
        speedup=winner["speedup"] or 0,
        size_ratio=(winner["bytes"] or 0) / (full["bytes"] or 1),
        metric_drop=winner["metric_drop"] or 0.0,
    )
    facts = {"optimized": report["optimized"], "batch_dependent": winner["batch_dependent"]}
    if report["capped"]:
        return facts
    report["rebuilt_metrics"] = winner["metrics"]
    return facts | {"metrics": winner["metrics"]}
