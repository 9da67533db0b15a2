"""Versions that are put together by hand, in milliseconds and without torch."""

import json

import onnx

from trainrelay.disk.checksum import file_sha256
from trainrelay.store.mlflow.registered_model import CHECKPOINT_TAG

PROCESSOR = """
import os
import time
from pathlib import Path

import numpy as np

class Rows:
    fields = FIELDS

    def __init__(self, name):
        self.name = name

    def preprocess(self, rows):
        if gate := os.environ.get("TEST_GATE"):
            Path(gate + ".reached").touch()
            while not Path(gate).exists():
                time.sleep(0.01)
        print("a processor may print")
        values = np.array([[self.number(row)] for row in rows])
        return values if BATCHED else values[0]

    def number(self, row):
        if "image" in row:
            if not row["image"].startswith(b"IMG"):
                raise ValueError("this is no image")
            return len(row["image"])
        return (row["age"] or 0) + {"basic": 0, "gold": 100, None: 0}[row["plan"]]

    def postprocess(self, outputs, rows):
        values = outputs["y"].reshape(-1)
        return [{"label": self.name, "value": value, "batch": len(rows)} for value in values]
"""
TABLE, IMAGE = {"age": "number", "plan": "string?"}, {"image": "bytes"}


def write_version(folder, factor=2, fields=TABLE, shape=("batch", 1), code=""):
    """Its model multiplies by `factor`. Without `fields` it has no processor."""
    folder = folder / f"version-{len(list(folder.glob('version-*'))) + 1}"
    (folder / "processor").mkdir(parents=True)
    sizes = ", ".join(map(str, shape))
    graph = f"""<ir_version: 8, opset_import: ["" : 18]> g (float[{sizes}] x) => (float[{sizes}] y)
        <float factor = {{{factor}}}> {{y = Mul(x, factor)}}"""
    onnx.save(onnx.parser.parse_model(graph), folder / "model.onnx")
    x, y = ([{"name": name, "dtype": "float32", "shape": shape}] for name in "xy")
    metadata = {"metadata_version": 1, "file": "model.onnx", "checked_sizes": {"batch": [1, 17]}}
    metadata["signature"] = {"inputs": x, "outputs": y}
    if fields:
        source = f"FIELDS, BATCHED = {fields!r}, {len(shape) == 2}\n{PROCESSOR}\n{code}"
        spec = {"source": "rows.py", "target": "Rows", "args": {"name": f"times {factor}"}}
        (folder / "processor/rows.py").write_text(source)
        (folder / "processor/processor.json").write_text(json.dumps(spec))
        metadata["processor"] = {"requirements": ["pillow"], "prediction_fields": ["label"]}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    files = {str(file.relative_to(folder)): file_sha256(file) for file in folder.rglob("*.*")}
    report = {"passed": True, "provider": "CPUExecutionProvider", "files": files}
    (folder / "report.json").write_text(json.dumps(report))
    return folder


def add_version(model, folder, *settings, promote=True, **named):
    folder = write_version(folder, *settings, **named)
    with model.connection.to("register a version") as client:
        if not client.search_registered_models(f"name = '{model.name}'"):
            client.create_registered_model(model.name)
        source, run_id = folder.as_uri(), None
        if model.connection.file is None:
            run = client.create_run(client.create_experiment(folder.name)).info
            client.log_artifacts(run.run_id, folder)
            source, run_id = run.artifact_uri, run.run_id
        made = client.create_model_version(model.name, source, run_id, {CHECKPOINT_TAG: "0"})
    if promote:
        model.set_alias("champion", made.version)
    return folder
