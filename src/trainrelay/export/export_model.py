"""Makes one export in a local folder, and gives the gate's report on it."""

import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainrelay.artifact import runtime
from trainrelay.checkpoint.format.manifest import finite
from trainrelay.disk.scratch import scratch_folder
from trainrelay.evaluation.evidence import Evidence
from trainrelay.evaluation.memory import micro_batch_size, within_memory
from trainrelay.export import metadata
from trainrelay.export.errors import CannotShip
from trainrelay.export.exporter_search import ExporterResult, ExporterSearch
from trainrelay.export.formats.exporters import FILES
from trainrelay.export.gate import compare
from trainrelay.export.gate.gate import Findings
from trainrelay.export.gate.rebuilt_model import RebuiltModelCheck
from trainrelay.export.local_paths import without_paths
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.export.signature.signature import Signature
from trainrelay.recipe.code.builder import Builder
from trainrelay.runs import provenance

# Another device or batch size moves a metric by less than this.
_DRIFT = 0.01


class SourceCheckpoint(NamedTuple):
    """The checkpoint that an export is made from, under the keys of metadata.json."""

    run_id: str
    step: int
    checkpoint_sha256: str
    metrics: Mapping[str, float | None]


def export_model(
    builder: Builder,
    weights: Any,
    origin: SourceCheckpoint,
    format: str,
    folder: Path,
    evidence: Evidence | None = None,
) -> dict[str, Any]:
    """Returns the gate's report. Of what is then in `folder`, only the report's `files` ship.

    `evidence` is what training recorded of `weights`, if the code is still the one that it ran.
    """
    with scratch_folder("files") as extra:
        return _produce(
            builder, weights, origin, format, folder, extra, RebuiltModelCheck(evidence)
        )


def _produce(
    builder: Builder,
    weights: Any,
    origin: SourceCheckpoint,
    format: str,
    folder: Path,
    extra: Path,
    rebuilt: RebuiltModelCheck,
) -> dict[str, Any]:
    settings = builder.recipe.export
    half = settings.fp16 and format == "onnx"
    tolerance = settings.tolerance or (compare.FP16_TOLERANCE if half else compare.FP32_TOLERANCE)
    report: dict[str, Any] = {"format": format, "step": origin.step, "tolerance": tolerance}
    report["provider"] = runtime.CPU if format == "onnx" else "cpu"
    try:
        if format == "onnx":
            report["provider"] = onnx_provider(settings.provider, half)
        on_gpu = report["provider"] == runtime.CUDA and torch.cuda.is_available()
        device = torch.device("cuda" if on_gpu else "cpu")
        reference = ReferenceModel(builder, weights, origin.step, device, rebuilt.before_prepare)
        rebuilt.after_prepare(reference)
        _fit_in_memory(reference)
        described, left_out = (
            metadata.describe_data(reference),
            metadata.add_files(reference, extra),
        )
        signature = Signature(reference)
        trials = ExporterSearch(signature, format, report["provider"], tolerance).run(folder)
    except CannotShip as refusal:
        trials = [ExporterResult(None, refusal.problem, refusal.advice)]
    for trial in trials:
        if half and trial.findings and trial.problem:
            trial.advice = f"Try without export.fp16, which stops at 65504. {trial.advice}"
    report |= _verdict(trials) | {"matches_training": rebuilt.matches, "rebuilt_metrics": None}
    if report["passed"]:
        report["rebuilt_metrics"] = _own_metrics(reference, rebuilt, origin, report)
        report["notes"] += [*left_out, *_remarks(signature, origin, report)]
        if report["rebuilt_metrics"] is not None:
            origin = origin._replace(metrics=report["rebuilt_metrics"])
        report["file"] = FILES[format]
        report["bytes"] = sum(file.stat().st_size for file in folder.iterdir())
        shutil.copytree(extra, folder, dirs_exist_ok=True)
        metadata.write(folder, _facts(signature, origin, report) | described)
        report["files"] = metadata.digests(folder)
    return report


def onnx_provider(setting: str, half: bool) -> str:
    provider = runtime.choose_provider(setting)
    if half and setting == "auto" and provider == runtime.CPU:
        raise CannotShip(
            "there is no GPU here, and the CPU computes much of an fp16 model in fp32",
            "Export on a machine with a GPU, or set export.provider: cpu if it is served on CPUs",
        )
    return provider


def _fit_in_memory(reference: ReferenceModel) -> None:
    """Validation's batches are larger than training's micro-batches only if they fit."""
    recipe = reference.builder.recipe
    if recipe.data.val_batch_size is None and reference.data.batch_size > micro_batch_size(recipe):
        within_memory(
            reference.data,
            recipe,
            lambda: reference.outputs(reference.inputs_of(next(reference.groups()))),
        )


def _own_metrics(
    reference: ReferenceModel,
    rebuilt: RebuiltModelCheck,
    origin: SourceCheckpoint,
    report: dict[str, Any],
) -> Mapping[str, float | None] | None:
    """The rebuilt model's, unless those of training are known to hold for it."""
    measured = {} if report["capped"] else report["metrics"].get("pytorch", {})
    if rebuilt.matches and (reference.settings.prepare or not _drifted(origin.metrics, measured)):
        return None
    if reference.builder.recipe.data.val is None:
        return None
    return measured if rebuilt.metrics is None else finite(rebuilt.metrics)


def _drifted(then: Mapping[str, float | None], now: Mapping[str, float | None]) -> list[str]:
    return [
        f"{name} is {_number(value):.4g} here and was {before:.4g} in training"
        for name, value in now.items()
        if (before := then.get(name)) is not None
        and not compare.metrics_agree(before, _number(value), _DRIFT)
    ]


def _verdict(trials: list[ExporterResult]) -> dict[str, Any]:
    passed = trials[-1].problem is None
    telling = trials[-1] if passed else next((t for t in trials if t.findings), trials[-1])
    found = telling.findings or Findings({})
    excuses = [f"in {count} comparisons the outputs {how}" for how, count in found.excuses.items()]
    refusals = [
        {key: getattr(trial, key) for key in ("exporter", "problem", "diverges_at", "advice")}
        for trial in trials
        if trial.problem
    ]
    return {
        "passed": passed,
        "exporter": telling.exporter if passed else None,
        "file": None,
        "bytes": None,
        "files": {},
        "errors": finite(found.errors),
        "metrics": {side: finite(values) for side, values in found.metrics.items()},
        "latency_ms": telling.latency_ms,
        "rows": found.rows,
        "capped": found.capped,
        "batch_sizes": sorted(found.batch_sizes),
        "shapes": len(found.shapes),
        "checked_sizes": {name: list(sizes) for name, sizes in found.sizes.items()},
        # A version ships with its report, and libraries put paths in their errors.
        "notes": without_paths([*sorted(found.notes), *excuses]),
        "refusals": without_paths(refusals),
    }


def _remarks(
    signature: Signature, origin: SourceCheckpoint, report: dict[str, Any]
) -> Iterator[str]:
    """What a file that matches the model may still be wrongly taken to promise."""
    settings, onnx = signature.reference.settings, report["format"] == "onnx"
    if onnx and settings.fp16 and report["provider"] == runtime.CPU:
        yield "checked on the CPU, which says nothing of fp16 on a GPU"
    if not onnx and settings.provider == "cuda":
        yield "made for the CPU and checked there: export.provider applies to ONNX only"
    if left_out := signature.served.left_out:
        yield f"outputs that are no tensors are left out: {', '.join(left_out[:10])}"
    if (own := report["rebuilt_metrics"]) is not None:
        if drifted := _drifted(origin.metrics, own):
            yield (
                f"the rebuilt model's {', and its '.join(drifted)}, so its own metrics are "
                "reported: the code or the data has changed, or the checkpoint lacks some state"
            )
    elif not report["capped"]:
        for drift in _drifted(origin.metrics, report["metrics"].get("pytorch", {})):
            yield f"PyTorch's {drift}: export.prepare alters it, or the data has changed"


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def _facts(
    signature: Signature, origin: SourceCheckpoint, report: dict[str, Any]
) -> dict[str, Any]:
    builder, onnx = signature.reference.builder, report["format"] == "onnx"
    settings = builder.recipe.export
    return {
        "name": builder.recipe.name,
        **{key: report[key] for key in ("format", "file", "exporter")},
        **({"opset": settings.opset, "fp16": settings.fp16} if onnx else {}),
        **({} if onnx else {"returns": signature.served.returns}),
        "signature": signature.as_json(),
        "checked_sizes": report["checked_sizes"],
        **origin._asdict(),
        "versions": provenance.versions(),
    }
