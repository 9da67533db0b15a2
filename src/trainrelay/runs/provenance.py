"""What a run was made with: its settings, libraries and commit."""

import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from trainrelay.recipe.load import LoadedRecipe
from trainrelay.secrets import without_credentials

_FOR_TRAINING = ("torch", "torchmetrics", "numpy", "safetensors")
_FOR_EXPORT = ("onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu")
_LIBRARIES = ("trainrelay", *_FOR_TRAINING, *_FOR_EXPORT, "mlflow", "prefect")


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def tags(folder: Path) -> dict[str, str]:
    found = {f"version.{name}": version for name, version in versions().items()}
    if commit := _git(folder, "rev-parse", "HEAD"):
        changed = _git(folder, "--no-optional-locks", "status", "--porcelain", "-uno")
        found["mlflow.source.git.commit"] = commit
        found["mlflow.source.git.dirty"] = str(bool(changed)).lower()
    return found


def parameters(loaded: LoadedRecipe) -> dict[str, str]:
    """The recipe as written, over the defaults that people compare runs by."""
    first = loaded.stages[0].recipe
    defaults = {
        "seed": first.seed,
        "data.batch_size": first.data.batch_size,
        "objective.target": first.objective.target,
        "train.optimizer.target": first.train.optimizer.target,
        "train.precision": first.train.precision,
    }
    flat = defaults | dict(_flat(loaded.written, ""))
    return {key: without_credentials(str(value)) for key, value in flat.items()}


def _flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else name)
    else:
        yield key, value


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
