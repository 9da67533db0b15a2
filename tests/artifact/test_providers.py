"""A version that was validated on CUDA runs there, and never leaves it without a word."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from tests.harness.devices import skip_without_cuda_provider
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.providers import ALLOW_FP16, CPU, CUDA
from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import TrainrelayError
from trainrelay.runs import provenance
from trainrelay.store.local_files import LocalFiles

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs CUDA not to work")
FP16 = [{"fp16": True}, {"optimized": {"method": "fp16"}}]


@pytest.fixture(params=["tensors", "rows"])
def version(request, tmp_path):
    """Makes the folder of a version that doubles its input, and was validated on CUDA."""
    pytest.importorskip("mlflow")
    from tests.serving.versions import TABLE, write_version
    from trainrelay.registry.version.mlflow_model import write_mlflow_files

    def make(**facts):
        folder = write_version(tmp_path, fields=TABLE if request.param == "rows" else None)
        metadata = json.loads((folder / "metadata.json").read_text()) | facts
        metadata |= dict.fromkeys(["run_id", "classes", "preprocessing", "step"])
        metadata |= {"versions": provenance.versions(), "checkpoint_sha256": "f" * 64}
        metadata.get("processor", {})["fields"] = TABLE
        (folder / "metadata.json").write_text(json.dumps(metadata))
        write_mlflow_files(folder, metadata, CUDA)
        report = json.loads((folder / "report.json").read_text()) | {"provider": CUDA}
        report["files"]["metadata.json"] = file_sha256(folder / "metadata.json")
        (folder / "report.json").write_text(json.dumps(report))
        return folder

    return make


def through_mlflow(folder):
    from mlflow import pyfunc

    model = pyfunc.load_model(str(folder))
    if (folder / "processor/rows.py").exists():
        return model.predict([{"age": 3, "plan": "basic"}])[0]["value"]
    return model.predict(np.float32([[3]]))["y"].item()


def through_trainrelay(folder):
    from trainrelay.serving.predictor import VersionPredictor

    predictor = VersionPredictor(1, ModelArtifact.open(LocalFiles(folder), ""))
    return predictor.predict_tensors([np.float32([[3]])])["y"][0][0]


@pytest.fixture
def sessions(monkeypatch):
    """An ONNX Runtime whose CUDA provider loads only after `preload_dlls`, as pip's does."""
    preloads, made, real = [], [], onnxruntime.InferenceSession

    class Session(real):
        def __init__(self, file, sess_options=None, providers=None):
            super().__init__(file, sess_options, [CPU])
            self.asked, self.has_cuda = providers, bool(preloads)
            made.append(self)

        def get_providers(self):
            return [CUDA, CPU] if self.has_cuda else [CPU]

    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloads.append(True))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    return made


def test_mlflow_loads_the_libraries_and_stays_on_cuda(version, sessions, caplog):
    assert through_mlflow(version(fp16=True)) == 6

    [session] = sessions
    assert session.has_cuda and session.asked == [(CUDA, {"use_tf32": "0"}), CPU]
    assert not session._enable_fallback and "runs on the CPU" not in caplog.text


@without_gpu
@pytest.mark.parametrize("predict", [through_mlflow, through_trainrelay])
def test_without_cuda_fp32_warns_and_fp16_needs_consent(version, predict, caplog, monkeypatch):
    assert predict(version()) == 6
    assert caplog.text.count("validated on CUDA, but runs on the CPU") == 1
    for facts in FP16:
        with pytest.raises((RuntimeError, TrainrelayError), match=f"in fp16 on CUDA.*{ALLOW_FP16}"):
            predict(version(**facts))
    monkeypatch.setenv(ALLOW_FP16, "1")
    assert predict(version(fp16=True)) == 6
    assert caplog.text.count("validated on CUDA, but runs on the CPU") == 2


@pytest.mark.gpu
def test_an_fp16_version_is_served_on_cuda_by_a_process_without_torch(version):
    skip_without_cuda_provider()
    folder = version(fp16=True)  # It would be refused on the CPU.
    script = "import sys; sys.modules['torch'] = None; import mlflow.pyfunc as p; p.load_model"
    subprocess.run([sys.executable, "-c", f"{script}({str(folder)!r})"], check=True)
    assert through_mlflow(folder) == through_trainrelay(folder) == 6
