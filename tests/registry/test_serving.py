import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import psutil
import pytest
from mlflow import pyfunc
from mlflow.exceptions import MlflowException

from tests.harness.environments import ONNX_RUNTIME, linked_environment

pytestmark = pytest.mark.xdist_group("registry")

X = np.random.default_rng(5).normal(size=(7, 6)).astype(np.float32)


def loaded(registry, run):
    _, version = registry.register(run)
    return pyfunc.load_model(str(registry.folder(version)))


def test_one_input_is_an_array_a_dict_or_a_column(registry):
    model, expected = loaded(registry, "fair"), X @ registry.weight_of("fair").numpy().T
    for given in (X, {"input": X}, pd.DataFrame({"input": X.tolist()})):
        np.testing.assert_allclose(model.predict(given)["output"], expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(X[:1])["output"], expected[:1], atol=1e-6)
    assert model.metadata.metadata["classes"] == ["a", "b", "c"]
    with pytest.raises(MlflowException, match="float64 does not match expected dtype float32"):
        model.predict(X.astype(np.float64))
    with pytest.raises(MlflowException, match=r"\(6,\) does not match expected shape \(-1, 6\)"):
        model.predict(X[0])


def test_several_inputs_and_outputs_go_by_name(registry):
    model, mask = loaded(registry, "masked"), (X > 0).astype(np.int64)
    answer = model.predict({"mask": mask, "x": X})
    np.testing.assert_allclose(answer["logits"], (X * mask)[:, :3], atol=1e-6)
    assert answer["label"].tolist() == (X * mask)[:, :3].argmax(1).tolist()
    with pytest.raises(MlflowException, match=r"missing inputs \['mask'\]"):
        model.predict({"x": X})


def bare_environment(folder, *more):
    """A venv of MLflow, ONNX Runtime, `more` and what they require. Returns its bin."""
    return linked_environment(folder, ["mlflow", ONNX_RUNTIME, *more])


@contextmanager
def serving(uri, environment, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)
        with opener.open(request, timeout=120) as response:
            return response.read()

    with log.open("w") as out:
        server = psutil.Popen(command, env=environment, stdout=out, stderr=out, cwd=log.parent)
    try:
        while True:
            assert server.poll() is None, log.read_text()
            with suppress(OSError):
                ask("ping")
                break
            time.sleep(0.2)
        yield lambda body: json.loads(ask("invocations", body))["predictions"]
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


def test_champion_is_served_with_only_mlflow_and_onnx_runtime(registry, tmp_path):
    registry.ship("poor")
    registry.ship("fair")
    commands = bare_environment(tmp_path / "bare")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {
        "PATH": f"{commands}{os.pathsep}{os.defpath}",
        "MLFLOW_TRACKING_URI": registry.model.connection.uri,
    }
    for module in ("torch", "onnx", "trainrelay"):
        command = [commands / "python", "-c", f"import {module}"]
        attempt = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert f"No module named '{module}'" in attempt.stderr

    weight, whole = registry.weight_of("fair").numpy(), [[3, 0, 0, 0, 1, 0]]
    with serving(f"models:/{registry.name}@champion", environment, tmp_path / "log") as predict:
        for body, x in [
            ({"inputs": X.tolist()}, X),
            ({"inputs": {"input": X[:2].tolist()}}, X[:2]),
            ({"instances": [{"input": row} for row in X.tolist()]}, X),
            ({"instances": whole}, whole),
        ]:
            np.testing.assert_allclose(predict(body)["output"], x @ weight.T, atol=1e-6)
        with pytest.raises(urllib.error.HTTPError) as refusal:
            predict({"inputs": [[1.0, 2.0]]})
        assert refusal.value.code == 400
        assert "does not match expected shape" in refusal.value.read().decode()
