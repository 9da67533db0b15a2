"""What a run was made with: its settings, libraries and commit."""

import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.reader import leaves
from trainrelay.secrets import without_credentials

_FOR_TRAINING = ("torch", "torchmetrics", "numpy", "safetensors")
_FOR_EXPORT = ("onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu")
_LIBRARIES = ("trainrelay", *_FOR_TRAINING, *_FOR_EXPORT, "mlflow", "prefect")
_IMPORT = re.compile(rb"^[ \t]*(?:import|from) +(\w+)", re.MULTILINE)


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


def imported_library_tags(loaded: LoadedRecipe) -> dict[str, str]:
    """The other libraries that this process has loaded, and that the recipe or its code names."""
    modules = sys.modules.copy()
    zoo = [
        each.__file__ for name, each in modules.items() if name.startswith("trainrelay.model_zoo")
    ]
    sources = [
        *(loaded.snapshot or {}).values(),
        *(Path(file).read_bytes() for file in zoo if file),
    ]
    names = {name.decode() for source in sources for name in _IMPORT.findall(source)}
    targets = [value for key, value in leaves(loaded.written) if key[-1] in ("target", "ref")]
    names |= {re.split("[.:]", str(target))[0] for target in targets}
    names -= {*sys.stdlib_module_names, *_LIBRARIES}
    found = {name: getattr(modules.get(name), "__version__", None) for name in sorted(names)}
    return {f"version.{name}": str(text) for name, text in found.items() if isinstance(text, str)}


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
