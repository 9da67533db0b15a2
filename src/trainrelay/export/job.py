"""One export of one checkpoint in one format: the job of an export process."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from trainrelay.checkpoint.manifest import Checkpoint, finite
from trainrelay.checkpoint.restore import read_weights
from trainrelay.export import compare, metadata, reporting, runtime
from trainrelay.export.exporters import FILES
from trainrelay.export.search import Search, Trial
from trainrelay.export.served import Unservable
from trainrelay.export.signature import Signature
from trainrelay.export.subject import Subject
from trainrelay.process import child
from trainrelay.runs import provenance
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import REPORT


def export(context: RunContext, checkpoint: Checkpoint, format: str, target: str) -> dict[str, Any]:
    """Stores the report under `target`, with the export if it passed, and returns the report."""
    context.patience.on_wait = child.beat
    files, settings = context.run.files, context.recipe.export
    half = settings.fp16 and format == "onnx"
    tolerance = settings.tolerance or (compare.FP16_TOLERANCE if half else compare.FP32_TOLERANCE)
    report: dict[str, Any] = {"format": format, "step": checkpoint.step, "tolerance": tolerance}
    report["provider"] = runtime.CPU if format == "onnx" else "cpu"
    with tempfile.TemporaryDirectory(prefix="trainrelay-export-") as scratch:
        folder = Path(scratch)
        try:
            if format == "onnx":
                report["provider"] = _provider(settings.provider, half)
            device = torch.device("cuda" if report["provider"] == runtime.CUDA else "cpu")
            builder = context.builder(context.source.stages[checkpoint.stage])
            subject = Subject(builder, read_weights(files, checkpoint), checkpoint.step, device)
            signature = Signature(subject)
            trials = Search(signature, format, report["provider"], tolerance).run(folder)
        except Unservable as refusal:
            trials = [Trial(None, refusal.problem, refusal.advice)]
        report |= _verdict(trials)
        if report["passed"]:
            if half and report["provider"] == runtime.CPU:
                report["notes"].append("checked on the CPU, which says nothing of fp16 on a GPU")
            report["file"] = FILES[format]
            report["bytes"] = sum(file.stat().st_size for file in folder.iterdir())
            metadata.add_files(subject, folder)
            metadata.write(folder, _facts(context, checkpoint, signature, report))
            report["files"] = metadata.digests(folder)
        for name in child.beating(report["files"]):
            files.put(f"{target}/{name}", folder / name)
    files.put(f"{target}/report.md", reporting.markdown(report).encode())
    files.put(f"{target}/{REPORT}", json.dumps(report, indent=2).encode())
    for path in files.list(target):
        if path.removeprefix(f"{target}/") not in (*report["files"], REPORT, "report.md"):
            files.delete(path)
    return report


def _provider(setting: str, half: bool) -> str:
    provider = runtime.choose_provider(setting)
    if half and setting == "auto" and provider == runtime.CPU:
        raise Unservable(
            "there is no GPU here, and the CPU computes much of an fp16 model in fp32",
            "Export on a machine with a GPU, or set export.provider: cpu if it is served on CPUs",
        )
    return provider


def _verdict(trials: list[Trial]) -> dict[str, Any]:
    passed = trials[-1].problem is None
    telling = trials[-1] if passed else next((t for t in trials if t.findings), trials[-1])
    found = telling.findings
    return {
        "passed": passed,
        "exporter": telling.exporter if passed else None,
        "file": None,
        "bytes": None,
        "files": {},
        "errors": finite(found.errors) if found else {},
        "metrics": {side: finite(values) for side, values in found.metrics.items()}
        if found
        else {},
        "latency_ms": telling.latency_ms,
        "rows": found.rows if found else 0,
        "capped": bool(found and found.capped),
        "batch_sizes": sorted(found.batch_sizes) if found else [],
        "shapes": len(found.shapes) if found else 0,
        "notes": sorted(found.notes) if found else [],
        "refusals": [
            {key: getattr(trial, key) for key in ("exporter", "problem", "diverges_at", "advice")}
            for trial in trials
            if trial.problem
        ],
    }


def _facts(
    context: RunContext, checkpoint: Checkpoint, signature: Signature, report: dict[str, Any]
) -> dict[str, Any]:
    settings, onnx = context.recipe.export, report["format"] == "onnx"
    return {
        "name": context.recipe.name,
        **{key: report[key] for key in ("format", "file", "exporter")},
        **({"opset": settings.opset, "fp16": settings.fp16} if onnx else {}),
        **({} if onnx else {"returns": signature.served.returns}),
        "signature": signature.as_json(),
        **metadata.describe_data(signature.subject),
        "run_id": context.run.run_id,
        "step": checkpoint.step,
        "checkpoint_sha256": checkpoint.sha256,
        "metrics": checkpoint.metrics,
        "recipe": metadata.without_paths(context.source.written),
        "versions": provenance.versions(),
    }
