"""A machine whose GPU is counted by NVML, and refused by CUDA."""

import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from trainrelay import gpus
from trainrelay.doctor import jobs
from trainrelay.errors import RecipeError
from trainrelay.export.formats.base import create_format
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import load
from trainrelay.training.device import choose_device

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="it needs a CUDA build of torch")

TOO_OLD = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU "
    "driver by downloading and installing a new version from the URL: ..."
)


@pytest.fixture
def failing_gpu(monkeypatch):
    def fail_with(message):
        def init():
            raise RuntimeError(message)

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 1)
        monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0)
        monkeypatch.setattr(torch._C, "_cuda_init", init)

    return fail_with


def builder(project, *overrides):
    loaded = load(project.recipe, overrides)
    return Builder(loaded, loaded.stages[0])


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("message", "advice"),
    [
        (TOO_OLD, r"too old \(found version 11040\)\. Install an NVIDIA driver for CUDA \d"),
        ("CUDA error: no kernel image is available\nSearch for", "torch that supports this GPU"),
    ],
)
def test_the_cause_and_both_ways_out_are_named(project, failing_gpu, device, message, advice):
    failing_gpu(message)
    with pytest.raises(RecipeError, match=f"{advice}.*set train.device=cpu"):
        choose_device(builder(project, f"train.device={device}"))
    assert "train.device=cpu" in jobs.check_devices()[1].remedy


def test_a_fault_that_may_pass_is_left_for_a_retry(project, failing_gpu):
    failing_gpu("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    with pytest.raises(RuntimeError, match="busy"):
        choose_device(builder(project))


@pytest.mark.parametrize("stage", ["training", "export", "scoring"])
def test_each_process_of_a_run_on_the_cpu_forgets_the_gpu(project, failing_gpu, stage):
    failing_gpu(TOO_OLD)
    assert torch.cuda.is_available()
    on_cpu = builder(project, "train.device=cpu")
    if stage == "training":
        assert choose_device(on_cpu).type == "cpu"
    elif stage == "export":
        create_format("onnx", on_cpu.recipe.export).choose_provider()
    else:
        assert not gpus.is_available()
    assert not torch.cuda.is_available()


OLD_DRIVER = """
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 1; return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
"""


@pytest.mark.slow
def test_a_whole_run_with_an_old_driver(project):
    """The stubs are found in place of NVIDIA's libraries, by every process of the command."""
    project.write(
        "prepared.py",
        """
        import torch

        def prepare():
            return torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu").item()
        """,
    )
    arguments = "run", project.recipe, "data.prepare.target=prepared:prepare", "promote={}"
    arguments += "--id", "one", "--json"
    with tempfile.TemporaryDirectory() as folder:  # The tests' own disk may refuse programs.
        for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
            command = "gcc", "-shared", "-fPIC", "-xc", "-", "-o", Path(folder, name)
            subprocess.run(command, input=OLD_DRIVER, text=True, check=True)
        env = {"LD_LIBRARY_PATH": folder, "CUDA_VISIBLE_DEVICES": None}
        refused = project.cli(*arguments, env=env)
        finished = project.cli(*arguments[:2], "train.device=cpu", *arguments[2:], env=env)

    assert refused.code == 2, refused.err
    assert "driver" in refused.err and "train.device=cpu" in refused.err
    assert finished.code == 0, finished.err
    assert finished.json["promoted"]
