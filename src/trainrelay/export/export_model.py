"""The steps of one export, from a checkpoint's weights to a local folder and the gate's report."""

import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from trainrelay.artifact.runner import CUDA
from trainrelay.artifact.schema import PROCESSOR, GateReport, OptimizationReport
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.disk.scratch import scratch_folder
from trainrelay.evaluation.evidence import Evidence
from trainrelay.export import metadata
from trainrelay.export.errors import CannotShip
from trainrelay.export.exporter_search import ExporterResult
from trainrelay.export.formats.base import ExportFormat, create_format
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.gate.rebuilt_model import RebuiltModelCheck, drift_notes
from trainrelay.export.gate.report import create_report, note_optimized
from trainrelay.export.processor.shipped import CreateProof, ShippedProcessor, why_left_out
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.export.signature.signature import FileSignature
from trainrelay.export.tensor_export import TensorExport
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


class ModelExport(Protocol):
    """The steps that differ between a model that generates and any other."""

    @property
    def signature(self) -> FileSignature: ...

    def write(self, folder: Path) -> list[ExporterResult]:
        """If the last result has no refusal, its file is in `folder` and has passed the gate."""

    def proof(self) -> CreateProof:
        """How a processor is proved on that file."""

    def optimize(self, file: Path, findings: GateFindings, seconds: float) -> OptimizationReport:
        """A candidate that wins takes the place of `file`. The export has taken `seconds`."""

    def facts(self) -> dict[str, Any]:
        """Its own keys of metadata.json."""

    def notes(self) -> list[str]: ...


def export_model(
    builder: Builder, source: ExportSource, name: str, folder: Path, scanned: Mapping[str, str]
) -> GateReport:
    """Export in the format `name`. Of what is then in `folder`, only the report's `files` ship."""
    started = time.perf_counter()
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
            results = (export := _create_export(reference, format)).write(folder)
        except CannotShip as refusal:
            results = [ExporterResult(None, refusal)]
        interface, found = None, results[-1].findings or GateFindings({})
        if results[-1].refusal is None and processor:
            digests |= processor.digests
            try:
                interface = processor.prove(export.proof(), description["classes"], found.rows)
            except CannotShip as refusal:
                results = [ExporterResult(PROCESSOR, refusal, found)]
        report = create_report(format, step, results, rebuilt.matches)
        if not report["passed"]:
            return report
        if builder.recipe.export.optimize and name == ONNX.name:
            seconds = time.perf_counter() - started
            report["optimization"] = export.optimize(folder / ONNX.file, found, seconds)
        report["bytes"] = sum(file.stat().st_size for file in folder.iterdir())
        digests |= metadata.digests(folder)
        shutil.copytree(extra_folder, folder, dirs_exist_ok=True)

    measured = {} if report["capped"] else report["metrics"].get("pytorch", {})
    own = report["rebuilt_metrics"] = rebuilt.own_metrics(reference, trained, measured)
    report["notes"] += [
        *notes,
        *format.notes(),
        *export.notes(),
        *drift_notes(trained, measured, own),
    ]
    facts = {
        "name": builder.recipe.name,
        "format": name,
        "file": report["file"],
        "exporter": report["exporter"],
        **format.metadata(export.signature),
        **export.facts(),
        "signature": export.signature.as_json(),
        "checked_sizes": report["checked_sizes"],
        "run_id": source.run_id,
        "step": step,
        "checkpoint_sha256": source.checkpoint.sha256,
        "metrics": trained if own is None else own,
        "versions": provenance.versions(),
    }
    facts |= note_optimized(report)
    if interface:
        report["processor"] = description["processor"] = interface
    report["files"] = metadata.write(folder, facts | description, digests)
    for title, plot in found.plots.items():
        source.store_plot(title, plot.svg(description["classes"]))
    return report


def _create_export(reference: ReferenceModel, format: ExportFormat) -> ModelExport:
    if not reference.settings.generation:
        return TensorExport(reference, format)
    from trainrelay.export.generation.export import GenerationExport  # it needs transformers

    return GenerationExport(reference, format)


def _package_processor(
    reference: ReferenceModel, folder: Path, notes: list[str]
) -> ShippedProcessor | None:
    if reference.builder.recipe.processor is None:
        return None
    if note := why_left_out(reference):
        notes.append(note)
        return None
    return ShippedProcessor(reference, folder)
