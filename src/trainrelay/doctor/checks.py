"""Checks the packages and the stores. An embedded store that does not exist yet is not made."""

import os
import platform
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import trainrelay
from trainrelay.disk import dirs
from trainrelay.doctor.finding import Finding
from trainrelay.errors import TrainrelayError, UsageError
from trainrelay.flows.server import embedded_prefect
from trainrelay.secrets import public_url

_MAIN_PACKAGES = ("trainrelay", "torch", "torchvision", "mlflow", "prefect", "onnx", "onnxscript")
# Each of these writes the same files as the others.
_RUNTIME_SUFFIXES = ("", "-gpu", "-directml", "-openvino", "-qnn", "-rocm", "-training")

_LOW_BYTES = 1 << 30


def check_packages() -> list[Finding]:
    versions: dict[str, set[str]] = defaultdict(set)
    for each in metadata.distributions():
        versions[canonicalize_name(each.name or "")].add(each.version)
    problems = []
    runtimes = [name for kind in _RUNTIME_SUFFIXES if (name := f"onnxruntime{kind}") in versions]
    if len(runtimes) > 1:
        wanted = '"onnxruntime-gpu[cuda,cudnn]"' if "onnxruntime-gpu" in runtimes else runtimes[0]
        text = f"{' and '.join(runtimes)} are installed together, and overwrite each other's files"
        remedy = f"pip uninstall -y {' '.join(runtimes)} && pip install {wanted}"
        problems.append(Finding("packages", text, remedy))
    problems += _unmet_requirements(versions)
    for name in _MAIN_PACKAGES:
        if len(versions.get(name, ())) > 1:
            text = f"{name} is installed as {' and '.join(sorted(versions[name]))}"
            problems.append(Finding("packages", text, "use a new virtual environment"))
    text = f"trainrelay {trainrelay.__version__} on Python {platform.python_version()}"
    return problems or [Finding("packages", f"{text}, no clashes")]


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


def check_home() -> list[Finding]:
    if os.environ.get("MLFLOW_TRACKING_URI") and os.environ.get("PREFECT_API_URL"):
        return []
    folder, remedy = dirs.home(), "set TRAINRELAY_HOME to a writable folder with room"
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return [Finding("home", f"cannot write to {folder}: {error.strerror}", remedy)]
    free = shutil.disk_usage(existing).free
    text = f"{folder}, {free / 2**30:.3g} GiB free"
    return [Finding("home", text, remedy if free < _LOW_BYTES else None)]


def check_mlflow() -> list[Finding]:
    from trainrelay.store.mlflow.client import Connection

    connection = Connection.from_environment()
    if connection.is_empty:
        return [Finding("mlflow", "embedded; the first run creates it")]
    try:
        with connection.to("list the experiments") as client:
            client.search_experiments(max_results=1)
    except TrainrelayError as error:
        remedy = (
            "check MLFLOW_TRACKING_URI, the credentials and the server's --allowed-hosts, "
            "or unset it to use the embedded store"
        )
        if isinstance(error, UsageError):  # a copy that cannot be parted from its original
            remedy = "copy the home again, or set TRAINRELAY_HOME to the original"
        elif connection.home:
            remedy = "restore mlflow.db from a backup, or set TRAINRELAY_HOME to a new folder"
        return [Finding("mlflow", str(error), remedy)]
    return [Finding("mlflow", f"answers at {public_url(connection.uri)}")]


def check_prefect() -> list[Finding]:
    if url := os.environ.get("PREFECT_API_URL"):
        return [_check_prefect_server(public_url(url))]
    if not (dirs.home() / "prefect").exists():
        return [Finding("prefect", "embedded; the first run creates it")]
    try:
        with embedded_prefect.prefect_server() as server:
            server.wait_until_ready()
    except TrainrelayError as error:
        remedy = f"remove {dirs.home() / 'prefect'}; runs and versions are kept in MLflow"
        return [Finding("prefect", str(error), remedy)]
    return [Finding("prefect", "the embedded server starts and answers")]


def _check_prefect_server(shown: str) -> Finding:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            # Unlike the health check, this needs the credentials and the database.
            client.read_flows(limit=1)
    except Exception as error:
        cause = (str(error) or type(error).__name__).partition("\n")[0]
        remedy = (
            "check PREFECT_API_URL, which ends in /api, and PREFECT_API_AUTH_STRING or "
            "PREFECT_API_KEY, or unset it to use the embedded server"
        )
        return Finding("prefect", f"cannot reach {shown}: {cause}", remedy)
    return Finding("prefect", f"answers at {shown}")
