"""A version's files: a copy that loads through MLflow with neither trainrelay nor torch."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import METADATA, REPORT, WEIGHTS
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.weights import write_weights
from trainrelay.disk.checksum import file_sha256
from trainrelay.disk.full_disk import working_folder
from trainrelay.export.metadata import digests
from trainrelay.process import child
from trainrelay.recipe.export_formats import FORMATS, ONNX
from trainrelay.registry.mlflow_model import write_mlflow_files
from trainrelay.runs.exports import ExportRecord
from trainrelay.store.base import Files


def store_version(
    files: Files, checkpoint: Checkpoint, exports: Sequence[ExportRecord], variant: str | None
) -> str:
    """Put a version's files among the run's, and return their folder.

    It is named for their content, so a slow attempt cannot change a version that another made.
    """
    with working_folder("version") as folder:
        names = _assemble(files, checkpoint, exports, folder)
        target = f"versions/step-{checkpoint.step:08d}-{file_sha256(folder / REPORT)[:12]}"
        target += f"-{variant[:12]}" if variant else ""
        # The report goes last: `verify` expects every file that a report names.
        for name in child.with_heartbeats([*names, REPORT]):
            files.put(f"{target}/{name}", folder / name)
    return target


def _assemble(
    files: Files, checkpoint: Checkpoint, exports: Sequence[ExportRecord], folder: Path
) -> list[str]:
    """`mlflow.onnx.save_model` would write the graph anew. These are the bytes that passed."""
    # ONNX comes last, so that its metadata and its report become the version's.
    for export in sorted(exports, key=lambda each: each.format == ONNX.name):
        artifact = ModelArtifact.open(files, export.folder)
        for name, file in artifact.verify().items():
            other = name == METADATA and export.format != ONNX.name
            copy = folder / (FORMATS[export.format].metadata_file if other else name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    write_weights(files, checkpoint, folder / WEIGHTS)
    write_mlflow_files(folder, artifact.metadata, artifact.report["provider"])
    report = artifact.report | {"files": digests(folder)}
    (folder / REPORT).write_text(json.dumps(report, indent=2))
    return list(report["files"])
