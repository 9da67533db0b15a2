"""The files that make a version an MLflow model."""

from pathlib import Path

import numpy as np
from mlflow.models import Model, ModelSignature
from mlflow.pyfunc import add_to_model
from mlflow.types import Schema, TensorSpec
from mlflow.utils.environment import _mlflow_conda_env, _PythonEnv
from ruamel.yaml import YAML

from trainrelay.artifact.runner import CPU
from trainrelay.artifact.schema import ModelMetadata, TensorInfo


def write_mlflow_files(folder: Path, metadata: ModelMetadata, provider: str) -> None:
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
