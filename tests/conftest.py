import gc
import os
import re
import shutil
import tempfile

import pytest

from trainrelay import telemetry

pytest.register_assert_rewrite("tests.harness")

from tests.harness import machine  # noqa: E402

machine.tune()

# Before any library is imported: no telemetry, and none of the developer's own servers.
for name in [
    name for name in os.environ if name.startswith(("MLFLOW_", "PREFECT_", "TRAINRELAY_"))
]:
    del os.environ[name]
SCRATCH = tempfile.mkdtemp(prefix="trainrelay-tests-", dir=os.getenv("PYTEST_DEBUG_TEMPROOT"))
os.environ.update(
    telemetry.OFF,
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    PREFECT_SERVER_ALLOW_EPHEMERAL_MODE="false",
    PREFECT_HOME=f"{SCRATCH}/prefect",
    TRAINRELAY_HOME=f"{SCRATCH}/home",
    XDG_CACHE_HOME=f"{SCRATCH}/cache",
)


def checks_gpu(config):
    return config.option.markexpr in ("gpu", "gpu or gpu_twin")


def pytest_configure(config):
    """Only a run of the GPU's tests sees one, so the others do the same on every machine."""
    if not checks_gpu(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_ignore_collect(collection_path, config):
    """The other tests import libraries that a bare GPU machine lacks."""
    if checks_gpu(config):
        files = (
            collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
        )
        texts = (file.read_text() for file in files if file.suffix == ".py")
        return None if any(re.search(r"mark\.gpu|EACH_DEVICE", text) for text in texts) else True
    return None


def pytest_collection_finish():
    gc.freeze()  # The libraries are imported by now, and no later collection need scan them.


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not checks_gpu(item.config):
            pytest.skip("it needs a GPU: run make gpu-check")
        if not torch.cuda.is_available():
            pytest.skip("torch sees no CUDA device")


@pytest.fixture(scope="session")
def prefect_url():
    """One real Prefect server for all tests. Commands find its login in the environment."""
    from trainrelay.flows.server import embedded_prefect, hosted_flow, login

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINRELAY_HOME", f"{SCRATCH}/server")
        with embedded_prefect.prefect_server() as server:
            patch.undo()
            server.wait_until_ready()
            patch.setenv("PREFECT_API_AUTH_STRING", login.auth_string(server.token))
            with hosted_flow.connected_to(server.url, server.token):
                yield f"{server.url}/api"


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Creating MLflow's tables takes seconds, so each home gets a copy."""
    from trainrelay.store.mlflow.client import Connection

    home = tmp_path_factory.mktemp("empty")
    with Connection(f"sqlite:///{home}/mlflow.db", home).to("create the tables"):
        return home / "mlflow.db"


@pytest.fixture
def project(tmp_path, monkeypatch, request):
    """A user's folder with a recipe and its code, and a home of its own."""
    from tests.harness.project import Project

    monkeypatch.setenv("TRAINRELAY_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    made = Project(tmp_path, request.getfixturevalue)
    yield made
    made.stop_processes()
