"""The steps of one export, from a checkpoint's weights to a local folder and the gate's report."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainrelay.artifact.runner import CUDA
from trainrelay.artifact.schema import PROCESSOR, GateReport, Optimized, Refusal
from trainrelay.checkpoint.format.manifest import Checkpoint, finite
from trainrelay.disk.scratch import scratch_folder
from trainrelay.evaluation.evidence import Evidence
from trainrelay.export import metadata
from trainrelay.export.errors import CannotShip
from trainrelay.export.exporter_search import ExporterResult, ExporterSearch
from trainrelay.export.formats.base import ExportFormat, create_format
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.gate.rebuilt_model import RebuiltModelCheck, drift_notes
from trainrelay.export.local_paths import without_paths
from trainrelay.export.optimize.search import optimize
from trainrelay.export.processor.shipped import ShippedProcessor, why_left_out
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.export.signature.signature import Signature
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.export_formats import ONNX
from trainrelay.runs import provenance


class ExportSource(NamedTuple):
    run_id: str
    checkpoint: Checkpoint
    weights: Any
    evidence: Evidence | None
    """What training recorded of `weights`, if the code is still the one that it ran."""
    store_plot: Callable[[str, str], None] = lambda name, svg: None
    """Keeps one of the objective's pictures with the run."""


def export_model(
    builder: Builder, source: ExportSource, name: str, folder: Path, scanned: Mapping[str, str]
) -> GateReport:
    """Export in the format `name`. Of what is then in `folder`, only the report's `files` ship."""
    format, rebuilt = create_format(name, builder.recipe.export), RebuiltModelCheck(source.evidence)
    step, trained = source.checkpoint.step, dict(source.checkpoint.metrics)
    with scratch_folder("files") as extra_folder:
        try:
            format.choose_provider()
            on_gpu = format.provider == CUDA and torch.cuda.is_available()
            device = torch.device("cuda" if on_gpu else "cpu")
            reference = ReferenceModel(builder, weights=source.weights, step=step, device=device)
            rebuilt.before_prepare(reference)
            reference.prepare()
            rebuilt.after_prepare(reference)
            reference.fit_batches_in_memory()
            description = metadata.describe_data(reference)
            digests, notes = metadata.add_extra_files(reference, extra_folder, scanned)
            processor = _package_processor(reference, extra_folder, notes)
            signature = Signature(reference)
            results = (search := ExporterSearch(signature, format)).run(folder)
        except CannotShip as refusal:
            results = [ExporterResult(None, refusal)]
        interface = None
        if results[-1].refusal is None and processor:
            found = results[-1].findings
            assert search.runner and found
            digests |= processor.digests
            try:
                classes = description["classes"]
                interface = processor.prove(search.judge, search.runner, classes, found.rows)
            except CannotShip as refusal:
                results = [ExporterResult(PROCESSOR, refusal, found)]
        report = _report(format, step, results, rebuilt.matches)
        if not report["passed"]:
            return report
        if builder.recipe.export.optimize and name == ONNX.name:
            found, file = results[-1].findings, folder / ONNX.file
            assert search.runner and found
            report["optimization"] = optimize(
                signature, file, search.runner, found, format.provider
            )
        report["bytes"] = sum(file.stat().st_size for file in folder.iterdir())
        digests |= metadata.digests(folder)
        shutil.copytree(extra_folder, folder, dirs_exist_ok=True)

    measured = {} if report["capped"] else report["metrics"].get("pytorch", {})
    own = report["rebuilt_metrics"] = rebuilt.own_metrics(reference, trained, measured)
    notes += format.notes()
    if left_out := signature.interface.left_out:
        notes.append(f"outputs that are no tensors are left out: {', '.join(left_out[:10])}")
    report["notes"] += [*notes, *drift_notes(trained, measured, own)]
    facts = {
        "name": builder.recipe.name,
        "format": name,
        "file": report["file"],
        "exporter": report["exporter"],
        **format.metadata(signature),
        "signature": signature.as_json(),
        "checked_sizes": report["checked_sizes"],
        "run_id": source.run_id,
        "step": step,
        "checkpoint_sha256": source.checkpoint.sha256,
        "metrics": trained if own is None else own,
        "versions": provenance.versions(),
    }
    facts |= _note_optimized(report)
    if interface:
        report["processor"] = description["processor"] = interface
    report["files"] = metadata.write(folder, facts | description, digests)
    for title, plot in (results[-1].findings or GateFindings({})).plots.items():
        source.store_plot(title, plot.svg(description["classes"]))
    return report


def _note_optimized(report: GateReport) -> dict[str, Any]:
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


def _package_processor(
    reference: ReferenceModel, folder: Path, notes: list[str]
) -> ShippedProcessor | None:
    if reference.builder.recipe.processor is None:
        return None
    if note := why_left_out(reference):
        notes.append(note)
        return None
    return ShippedProcessor(reference, folder)


def _report(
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
