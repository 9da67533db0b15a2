import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.faults import scene
from tests.faults.scene import Flow, at, hooks, resumed_from
from tests.harness.project import assert_same_state
from tests.harness.servers import FaultyProxy, mlflow_server
from tests.scaling.support import only, ranked
from trainrelay.errors import UsageError
from trainrelay.process.launchers import ray_train
from trainrelay.store.lookup import default_store

RAY = "train.engine=ray", "train.processes=2"


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    """A request for any other host ends at this proxy, and fails the test."""
    # Ray's sockets lie in it, and their paths must be short.
    with tempfile.TemporaryDirectory() as scratch, FaultyProxy(None) as proxy:
        proxy.down()
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        for name, value in {"http_proxy": proxy.url, "no_proxy": "127.0.0.1,localhost"}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        yield
        assert proxy.requests == []


@pytest.fixture
def cluster(project, monkeypatch):
    command = [sys.executable, Path(__file__).with_name("cluster.py"), project.root]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ray:

        def tell(line):
            print(line, file=ray.stdin, flush=True)
            assert ray.stdout.readline() == "done\n"

        monkeypatch.setenv("RAY_ADDRESS", ray.stdout.readline().strip())
        yield tell


@pytest.mark.slow
def test_a_node_is_replaced_and_the_run_ends_exactly(project, cluster, monkeypatch, uninterrupted):
    twin = uninterrupted("train.processes=2")
    with mlflow_server(project.root / "server") as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        project.store = default_store()
        cluster("add first")
        pause = ranked("Pause", step=12, marker=str(project.root / "paused"))
        flow = Flow(project, *RAY, hooks(ranked("Where"), pause))
        scene.wait_until(
            lambda: (project.root / "paused").exists() or not flow.process.is_running()
        )
        # From here on, the code is only in the store.
        shutil.rmtree(project.folder)
        cluster("remove first")
        scene.wait_until(lambda: flow.has_said("trying again") or not flow.process.is_running())
        cluster("add second")
        ended = flow.ended()
        assert ended.code == 0, ended.err
        assert ended.err.count(f"trained with {project.folder}/ranked.py") == 4
        assert resumed_from(project.run()) == [None, 10]
        assert_same_state(project.run(), twin)
        assert scene.strays(project.run()) == set()


@pytest.mark.slow
def test_a_local_ray_is_stopped_and_resumed_by_torchrun(project, assert_unharmed):
    waits = hooks(only(1, at(12, "await_sigterm")))
    flow = Flow(project, *RAY, "train.strategy=fsdp", waits)
    scene.paused_trainer(project)
    flow.process.terminate()
    ended = flow.ended()
    assert ended.code == 128 + signal.SIGTERM, ended.err
    scene.wait_until(lambda: not scene.processes_of(project))
    run = project.train("train.processes=2", "train.strategy=fsdp", waits).run
    assert resumed_from(run) == [None, 12]
    assert_unharmed(run, "train.processes=2", "train.strategy=fsdp")


@pytest.mark.slow
def test_a_store_that_is_a_file_is_refused_on_another_node(project, cluster):
    cluster("add other")
    with pytest.raises(UsageError, match="another Ray node, which cannot use a store that is a f"):
        project.train(*RAY)


def test_an_address_from_outside_the_cluster_is_refused(project, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:1")
    with pytest.raises(UsageError, match="training must start on a node of the cluster"):
        project.train(*RAY)


def test_a_supervising_worker_opens_no_context_on_its_gpu(monkeypatch):
    import ray.train.torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    monkeypatch.setattr(ray.train.torch, "get_device", lambda: torch.device("cuda", 1))
    sent = ray.cloudpickle.loads(ray.cloudpickle.dumps(ray_train._supervising_config(ray)))
    with sent.train_func_context():
        assert chosen == []
    with ray.train.torch.TorchConfig().train_func_context():
        assert chosen == [torch.device("cuda", 1)]
