"""Makes one export in a local folder, and gives the gate's report on it."""

import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainrelay.checkpoint.manifest import finite
from trainrelay.export import compare, metadata, runtime
from trainrelay.export.exporters import FILES
from trainrelay.export.gate import Findings
from trainrelay.export.paths import without_paths
from trainrelay.export.search import Search, Trial
from trainrelay.export.served import Unservable
from trainrelay.export.signature import Signature
from trainrelay.export.subject import Subject
from trainrelay.recipe.targets import Builder
from trainrelay.runs import provenance
from trainrelay.scratch import scratch_folder

# Another device or batch size moves a metric by less than this.
_DRIFT = 0.01


class Origin(NamedTuple):
    """The checkpoint that an export is made from, under the keys of metadata.json."""

    run_id: str
    step: int
    checkpoint_sha256: str
    metrics: Mapping[str, float | None]


def produce(
    builder: Builder, weights: Any, origin: Origin, format: str, folder: Path
) -> dict[str, Any]:
    """Returns the gate's report. Of what is then in `folder`, only the report's `files` ship."""
    with scratch_folder("files") as extra:
        return _produce(builder, weights, origin, format, folder, extra)


def _produce(
    builder: Builder, weights: Any, origin: Origin, format: str, folder: Path, extra: Path
) -> dict[str, Any]:
    settings = builder.recipe.export
    half = settings.fp16 and format == "onnx"
    tolerance = settings.tolerance or (compare.FP16_TOLERANCE if half else compare.FP32_TOLERANCE)
    report: dict[str, Any] = {"format": format, "step": origin.step, "tolerance": tolerance}
    report["provider"] = runtime.CPU if format == "onnx" else "cpu"
    try:
        if format == "onnx":
            report["provider"] = _provider(settings.provider, half)
        on_gpu = report["provider"] == runtime.CUDA and torch.cuda.is_available()
        subject = Subject(builder, weights, origin.step, torch.device("cuda" if on_gpu else "cpu"))
        described, left_out = metadata.describe_data(subject), metadata.add_files(subject, extra)
        signature = Signature(subject)
        trials = Search(signature, format, report["provider"], tolerance).run(folder)
    except Unservable as refusal:
        trials = [Trial(None, refusal.problem, refusal.advice)]
    for trial in trials:
        if half and trial.findings and trial.problem:
            trial.advice = f"Try without export.fp16, which stops at 65504. {trial.advice}"
    report |= _verdict(trials)
    if report["passed"]:
        report["notes"] += [*left_out, *_remarks(signature, origin, report)]
        report["file"] = FILES[format]
        report["bytes"] = sum(file.stat().st_size for file in folder.iterdir())
        shutil.copytree(extra, folder, dirs_exist_ok=True)
        metadata.write(folder, _facts(signature, origin, report) | described)
        report["files"] = metadata.digests(folder)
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


def _remarks(signature: Signature, origin: Origin, report: dict[str, Any]) -> Iterator[str]:
    """What a file that matches the model may still be wrongly taken to promise."""
    settings, onnx = signature.subject.settings, report["format"] == "onnx"
    if onnx and settings.fp16 and report["provider"] == runtime.CPU:
        yield "checked on the CPU, which says nothing of fp16 on a GPU"
    if not onnx and settings.provider == "cuda":
        yield "made for the CPU and checked there: export.provider applies to ONNX only"
    if left_out := signature.served.left_out:
        yield f"outputs that are no tensors are left out: {', '.join(left_out[:10])}"
    for name, now in ({} if report["capped"] else report["metrics"].get("pytorch", {})).items():
        then = origin.metrics.get(name)
        if then is not None and not compare.metrics_agree(then, _number(now), _DRIFT):
            yield (
                f"PyTorch's {name} is {_number(now):.4g} here and was {then:.4g} in training: the "
                "data has changed, export.prepare alters it, or state_dict() misses some state"
            )


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def _facts(signature: Signature, origin: Origin, report: dict[str, Any]) -> dict[str, Any]:
    builder, onnx = signature.subject.builder, report["format"] == "onnx"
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
