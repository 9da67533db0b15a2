"""The file that `export.optimize` chose is the one that is registered, scored and served."""

import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import safetensors.torch
import torch
from mlflow import pyfunc

from tests.export.optimize import taught
from tests.registry.conftest import register
from tests.registry.jobs import RUN_JOB
from trainrelay.artifact.versions import open_version
from trainrelay.export import launch as exporting
from trainrelay.export.formats.onnx import OnnxFormat
from trainrelay.export.optimize import search
from trainrelay.export.optimize.methods import DynamicInt8
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job
from trainrelay.registry import launch
from trainrelay.registry.request import RunPromotion
from trainrelay.runs import report
from trainrelay.serving.predictor import VersionPredictor
from trainrelay.store.mlflow.registered_model import RegisteredModel

RECIPE = """\
name: taught
model: {target: taught:dense}
data:
  val: {target: taught:Rows}
  batch_size: 16
warm_start: {from: weights.safetensors}
processor: {target: served:Served}
export: {provider: cpu}
promote: {alias: champion}
"""
PROCESSOR = """
    import numpy as np

    class Served:
        fields = {"values": "json"}

        def preprocess(self, rows):
            return np.array([row["values"] for row in rows])

        def postprocess(self, outputs, rows):
            return [{"scores": each.tolist()} for each in outputs["output"]]
"""


def with_only_dynamic_int8(job):
    """In the child. It is the one method whose rows depend on their batch."""
    search.METHODS = [DynamicInt8]
    OnnxFormat.exporters = [each for each in OnnxFormat.exporters if each.traces]
    return job.run()


@pytest.mark.slow
def test_the_optimized_file_is_the_version(project, monkeypatch):
    project.write("recipe.yaml", RECIPE)
    project.write("served.py", PROCESSOR)
    shutil.copy(Path(taught.__file__), project.folder)
    weights = taught.dense(outliers=[4]).state_dict()
    safetensors.torch.save_file(weights, project.folder / "weights.safetensors")
    model = RegisteredModel(project.use_mlflow().connection, "taught")
    project.train()

    def ship(*overrides):
        context = project.open(*overrides)
        [checkpoint] = exporting.chosen_checkpoints(context)
        with monkeypatch.context() as patch:
            patch.setattr(
                RUN_JOB, lambda job, **how: run_job(Job(with_only_dynamic_int8, job), **how)
            )
            made, _ = exporting.export(context, checkpoint, "onnx")
        return context, register(context, [made]), report.describe(context.run)

    _, version, described = ship()
    assert (version, described["exports"][0]["optimized"]) == (1, None)
    key = "export.optimize={goal: size, max_drop: 0.05}"
    context, version, described = ship(key)
    assert version == ship(key)[1] == 2
    [export] = json.loads(json.dumps(described))["exports"]
    assert export["optimized"].keys() == {"method", "speedup", "size_ratio", "metric_drop"}
    artifact, size = open_version(model, 2), Path(export["path"]).stat().st_size
    assert artifact.file("model.onnx").read_bytes() == Path(export["path"]).read_bytes()
    full_size = open_version(model, 1).file("model.onnx").stat().st_size
    assert export["optimized"]["size_ratio"] == size / full_size < 0.6

    assert launch.promote(RunPromotion(context, 2)).promoted
    assert f"{size / 1e6}" in model.tags(2)["trainrelay.decision.champion"]

    # A row gets the answer that it gets alone, whatever comes with it.
    values = torch.cat([taught.Rows().rows[:1], 50 * taught.Rows().rows[1:3]]).numpy()
    session = onnxruntime.InferenceSession(export["path"], providers=["CPUExecutionProvider"])
    name, rows = session.get_inputs()[0].name, [{"values": each.tolist()} for each in values]
    alone, together = (session.run(None, {name: x})[0][0].tolist() for x in (values[:1], values))
    assert alone != pytest.approx(together, abs=1e-4)
    served = pyfunc.load_model(str(model.files(2).root)).predict(rows)
    assert served[0]["scores"] == pytest.approx(alone, abs=1e-5)
    predictors = [VersionPredictor(n, open_version(model, n)) for n in (1, 2)]
    assert [each.batch_size() for each in predictors] == [32, 1]
    assert predictors[1].predict([predictors[1].read(rows[0])]) == served[:1]
