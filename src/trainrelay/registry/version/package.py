"""A version's files: a copy that loads through MLflow with neither trainrelay nor torch."""

import json
import posixpath
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import METADATA, REPORT, WEIGHTS
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol import freeing
from trainrelay.checkpoint.weights import write_weights
from trainrelay.disk.checksum import file_sha256
from trainrelay.disk.full_disk import working_folder
from trainrelay.export.metadata import digests
from trainrelay.process import child
from trainrelay.recipe.export_formats import FORMATS, ONNX
from trainrelay.registry.version.mlflow_model import write_mlflow_files
from trainrelay.runs.exports import ExportRecord
from trainrelay.store.base import Files, Run


def store_version(
    run: Run, checkpoint: Checkpoint, exports: Sequence[ExportRecord], variant: str | None
) -> str:
    """Put a version's files among the run's, and return their folder.

    A folder is bound to one content, so a slow attempt cannot change a version that another made.
    """
    files = run.files
    # ONNX comes last, so that its metadata and its report become the version's.
    ordered = sorted(exports, key=lambda each: each.format == ONNX.name)
    artifacts = [replace(ModelArtifact.open(files, e.folder), use_cache=True) for e in ordered]
    with working_folder("version") as folder:
        made, onnx = _assemble(files, checkpoint, artifacts, folder), artifacts[-1]
        content = file_sha256(folder / REPORT)[:12] + (f"-{variant[:12]}" if variant else "")
        # A slow `prune` may still be emptying these.
        freed = {each.folder for each in freeing.freed_versions(run.info().records).values()}
        target = onnx.report.get("stored_in")
        if target and target not in freed and run.record(_bound(target), content) == content:
            names = [name for name, digest in made.items() if onnx.digests.get(name) != digest]
        else:
            target, names = f"versions/step-{checkpoint.step:08d}-{content}", list(made)
            while target in freed:
                target += "-again"
        # The report goes last: `verify` expects every file that a report names.
        for name in child.with_heartbeats([*names, REPORT]):
            files.put(f"{target}/{name}", folder / name)
    return target


def _bound(folder: str) -> str:
    """The record that says which version has got the folder of an export's files."""
    return f"folder.{posixpath.basename(folder)}"


def _assemble(
    files: Files, checkpoint: Checkpoint, artifacts: Sequence[ModelArtifact], folder: Path
) -> dict[str, str]:
    """`mlflow.onnx.save_model` would write the graph anew. These are the bytes that passed."""
    for artifact in artifacts:
        format = FORMATS[artifact.report["format"]]
        for name, file in artifact.verify().items():
            copy = folder / (format.metadata_file if name == METADATA and format != ONNX else name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    write_weights(files, checkpoint, folder / WEIGHTS, tied_once=True)
    write_mlflow_files(folder, artifact.metadata, artifact.report["provider"])
    report = artifact.report | {"files": digests(folder)}
    report.pop("stored_in", None)
    (folder / REPORT).write_text(json.dumps(report, indent=2))
    return report["files"]
