"""The files that make a version an MLflow model."""

import copy
import hashlib
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.models import Model, ModelSignature
from mlflow.pyfunc import add_to_model
from mlflow.types import ColSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType
from mlflow.utils.environment import _mlflow_conda_env, _PythonEnv
from ruamel.yaml import YAML

from trainrelay.artifact.processor_runtime import parse_fields
from trainrelay.artifact.runner import CPU
from trainrelay.artifact.schema import (
    LOADER_FOLDER,
    ModelMetadata,
    ProcessorInfo,
    TensorInfo,
    TensorSignature,
)

_LOADER, _IMPORTED = "pyfunc_model", ("processor_runtime.py", "providers.py")


def write_mlflow_files(folder: Path, metadata: ModelMetadata, provider: str) -> None:
    versions = metadata["versions"]
    runtime = "onnxruntime" if provider == CPU else "onnxruntime-gpu[cuda,cudnn]"
    runtime_version = versions.get("onnxruntime-gpu") or versions["onnxruntime"]
    requirements = [f"mlflow=={versions['mlflow']}", f"{runtime}=={runtime_version}"]
    if processor := metadata.get("processor"):
        requirements += processor["requirements"]
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n")
    YAML().dump(_mlflow_conda_env(additional_pip_deps=requirements), folder / "conda.yaml")
    _PythonEnv.current().to_yaml(folder / "python_env.yaml")
    model = Model(
        run_id=metadata["run_id"],
        signature=_row_signature(processor)
        if processor
        else _tensor_signature(metadata["signature"]),
        metadata={key: metadata[key] for key in ("classes", "preprocessing", "step")},
        model_uuid=metadata["checkpoint_sha256"][:32],
    )
    # With no clock and no random id in them, a retry writes the same files to the same folder.
    del model.utc_time_created
    file = metadata["file"]
    # The gate ran without TF32, which CUDA would otherwise use.
    providers = [CPU] if provider == CPU else [[provider, {"use_tf32": "0"}], CPU]
    loader: dict[str, Any] = {"loader_module": "mlflow.onnx", "data": file}
    if processor or provider != CPU:
        loader = {"loader_module": _write_loader(folder / LOADER_FOLDER), "code": LOADER_FOLDER}
        # The YAML writer would link two uses of one list.
        loader["model_config"] = {"providers": copy.deepcopy(providers)}
    add_to_model(model, **loader, conda_env="conda.yaml", python_env="python_env.yaml")
    model.add_flavor("onnx", onnx_version=versions["onnx"], data=file, providers=providers)
    model.save(str(folder / "MLmodel"))


def _write_loader(folder: Path) -> str:
    """Returns its module. That is named for its content, as MLflow imports each name only once."""
    package = resources.files("trainrelay.artifact")
    files = {name: (package / name).read_bytes() for name in (f"{_LOADER}.py", *_IMPORTED)}
    name = f"loader_{hashlib.sha256(b''.join(files.values())).hexdigest()[:16]}"
    (folder / name).mkdir(parents=True)
    for file, content in files.items():
        (folder / name / file).write_bytes(content)
    return f"{name}.{_LOADER}"


def _row_signature(processor: ProcessorInfo) -> ModelSignature:
    """The processor checks the types. MLflow's own refuse 3 as a number, and a missing integer."""
    fields = parse_fields(processor["fields"])
    inputs = [ColSpec(AnyType(), name, required=not each.optional) for name, each in fields.items()]
    outputs = [ColSpec(AnyType(), name) for name in processor["prediction_fields"]]
    return ModelSignature(Schema([*inputs]), Schema([*outputs]) if outputs else None)


def _tensor_signature(signature: TensorSignature) -> ModelSignature:
    sides = signature["inputs"], signature["outputs"]
    inputs, outputs = (Schema([_mlflow_spec(each) for each in side]) for side in sides)
    return ModelSignature(inputs, outputs)


def _mlflow_spec(tensor: TensorInfo) -> TensorSpec:
    shape = [size if isinstance(size, int) else -1 for size in tensor["shape"]]
    return TensorSpec(np.dtype(tensor["dtype"]), shape, tensor["name"])
