import os

import pytest

from tests.faults.conftest import assert_unharmed, uninterrupted  # noqa: F401
from tests.faults.conftest import project as troubled_project
from tests.slurm.cluster import slurm_cluster

project = troubled_project


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", os.devnull)


@pytest.fixture(scope="module")
def running_cluster():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, no_other_cluster, project, monkeypatch):
    """Every test ends by checking that it has left neither a job nor a job's folder."""
    for name, value in (running_cluster.environment | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    yield running_cluster
    try:
        project.stop_processes()
        running_cluster.wait_until(
            lambda: not (running_cluster.jobs() or list(project.home.glob("slurm/*")))
        )
    finally:
        running_cluster.reset()
