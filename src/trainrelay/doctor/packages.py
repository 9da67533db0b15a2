"""Finds installed packages that conflict with each other."""

import platform
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import trainrelay
from trainrelay.doctor.finding import Finding

_MAIN_PACKAGES = ("trainrelay", "torch", "torchvision", "mlflow", "prefect", "onnx", "onnxscript")
# Each of these writes the same files as the others.
_RUNTIME_SUFFIXES = ("", "-gpu", "-directml", "-openvino", "-qnn", "-rocm", "-training")


def check_packages() -> list[Finding]:
    versions: dict[str, set[str]] = defaultdict(set)
    for each in metadata.distributions():
        versions[canonicalize_name(each.name or "")].add(each.version)
    problems = [*_clashing_runtimes(versions), *_unmet_requirements(versions)]
    for name in _MAIN_PACKAGES:
        if len(versions.get(name, ())) > 1:
            text = f"{name} is installed as {' and '.join(sorted(versions[name]))}"
            problems.append(Finding("packages", text, "use a new virtual environment"))
    text = f"trainrelay {trainrelay.__version__} on Python {platform.python_version()}"
    return problems or [Finding("packages", f"{text}, no clashes")]


def _clashing_runtimes(versions: dict[str, set[str]]) -> Iterator[Finding]:
    present = [name for kind in _RUNTIME_SUFFIXES if (name := f"onnxruntime{kind}") in versions]
    if len(present) > 1:
        wanted = '"onnxruntime-gpu[cuda,cudnn]"' if "onnxruntime-gpu" in present else present[0]
        yield Finding(
            "packages",
            f"{' and '.join(present)} are installed together, and overwrite each other's files",
            f"pip uninstall -y {' '.join(present)} && pip install {wanted}",
        )


def _unmet_requirements(versions: dict[str, set[str]]) -> Iterator[Finding]:
    for name in filter(versions.__contains__, _MAIN_PACKAGES):
        for wanted in map(Requirement, metadata.requires(name) or ()):
            if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
                continue
            found = versions.get(canonicalize_name(wanted.name))
            # Any build of ONNX Runtime will do. Whether it loads is tried elsewhere.
            if not found and wanted.name.startswith("onnxruntime"):
                continue
            if not found or not wanted.specifier.contains(metadata.version(wanted.name), True):
                needs = f"{wanted.name}{wanted.specifier}"
                has = f"{metadata.version(wanted.name)} is" if found else "it is not"
                text = f"{name} needs {needs}, but {has} installed"
                yield Finding("packages", text, f'pip install "{needs}"')
