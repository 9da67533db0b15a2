import socket

import pytest
import torch

from trainrelay.doctor import checks, jobs, launch
from trainrelay.doctor.checks import check_packages
from trainrelay.process.job import Job


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, version):
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.fixture
def dead_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://me:hunter22@127.0.0.1:{reserved.getsockname()[1]}"


def test_two_onnx_runtimes_clash(install):
    install("onnxruntime", "1.30.0")
    install("onnxruntime_gpu", "1.30.0")
    [found] = check_packages()
    assert "overwrite each other's files" in found.text
    assert found.remedy.startswith("pip uninstall -y onnxruntime onnxruntime-gpu && pip install")


def test_a_torch_that_torchvision_was_not_built_for_clashes(install):
    install("torch", "2.11.0")
    texts = [each.text for each in check_packages() if each.remedy]
    assert any(text.startswith("torchvision needs torch") for text in texts)
    assert any(text.startswith("torch is installed as 2.11.0 and") for text in texts)


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_a_gpu_that_onnx_runtime_cannot_use_is_a_problem(monkeypatch):
    assert [each.remedy for each in jobs.check_onnx_runtime()] == [None]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "fell back to the CPU" in jobs.check_onnx_runtime()[1].text


def test_a_broken_onnx_runtime_is_reported_with_its_remedy(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    [found] = launch.check_library("onnxruntime", Job(jobs.check_onnx_runtime))
    assert "SIGABRT" in found.text and "pip uninstall" in found.remedy


def test_stores_that_answer(project, prefect_url, monkeypatch):
    project.use_mlflow()
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    for [found] in (checks.check_mlflow(), checks.check_prefect()):
        assert found.text.startswith("answers at ") and not found.remedy


def test_stores_that_do_not_answer(project, dead_address, monkeypatch):
    from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    monkeypatch.setenv("MLFLOW_TRACKING_URI", dead_address)
    monkeypatch.setenv("PREFECT_API_URL", dead_address)
    with temporary_settings({PREFECT_API_URL: dead_address, PREFECT_CLIENT_MAX_RETRIES: 0}):
        [mlflow], [prefect] = checks.check_mlflow(), checks.check_prefect()
    assert "MLFLOW_TRACKING_URI" in mlflow.remedy and "PREFECT_API_URL" in prefect.remedy
    assert "hunter22" not in mlflow.text + prefect.text


def test_a_home_that_cannot_be_made(project, monkeypatch):
    monkeypatch.setenv("TRAINRELAY_HOME", str(project.recipe / "home"))
    [found] = checks.check_home()
    assert "Not a directory" in found.text and "TRAINRELAY_HOME" in found.remedy
