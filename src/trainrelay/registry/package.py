"""A version's files: a copy that loads through MLflow with neither trainrelay nor torch."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mlflow.models import Model, ModelSignature
from mlflow.pyfunc import add_to_model
from mlflow.types import Schema, TensorSpec
from mlflow.utils.environment import _mlflow_conda_env, _PythonEnv
from ruamel.yaml import YAML

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.runner import CPU
from trainrelay.artifact.schema import METADATA, REPORT, WEIGHTS, ModelMetadata, TensorInfo
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.weights import write_weights
from trainrelay.disk.checksum import file_sha256
from trainrelay.disk.full_disk import working_folder
from trainrelay.export.metadata import digests
from trainrelay.process import child
from trainrelay.recipe.export_formats import FORMATS, ONNX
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
    _write_mlflow_files(folder, artifact.metadata, artifact.report["provider"])
    report = artifact.report | {"files": digests(folder)}
    (folder / REPORT).write_text(json.dumps(report, indent=2))
    return list(report["files"])


def _write_mlflow_files(folder: Path, metadata: ModelMetadata, provider: str) -> None:
    versions = metadata["versions"]
    runtime = "onnxruntime" if provider == CPU else "onnxruntime-gpu[cuda,cudnn]"
    runtime_version = versions.get("onnxruntime-gpu") or versions["onnxruntime"]
    requirements = [f"mlflow=={versions['mlflow']}", f"{runtime}=={runtime_version}"]
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n")
    YAML().dump(_mlflow_conda_env(additional_pip_deps=requirements), folder / "conda.yaml")
    _PythonEnv.current().to_yaml(folder / "python_env.yaml")
    signature = metadata["signature"]["inputs"], metadata["signature"]["outputs"]
    inputs, outputs = (Schema([_mlflow_spec(each) for each in side]) for side in signature)
    model = Model(
        run_id=metadata["run_id"],
        signature=ModelSignature(inputs, outputs),
        metadata={key: metadata[key] for key in ("classes", "preprocessing", "step")},
        model_uuid=metadata["checkpoint_sha256"][:32],
    )
    # With no clock and no random id in them, a retry writes the same files to the same folder.
    del model.utc_time_created
    file = metadata["file"]
    add_to_model(
        model, "mlflow.onnx", data=file, conda_env="conda.yaml", python_env="python_env.yaml"
    )
    # The gate ran without TF32, which CUDA would otherwise use.
    providers = [CPU] if provider == CPU else [[provider, {"use_tf32": "0"}], CPU]
    model.add_flavor("onnx", onnx_version=versions["onnx"], data=file, providers=providers)
    model.save(str(folder / "MLmodel"))


def _mlflow_spec(tensor: TensorInfo) -> TensorSpec:
    shape = [size if isinstance(size, int) else -1 for size in tensor["shape"]]
    return TensorSpec(np.dtype(tensor["dtype"]), shape, tensor["name"])
