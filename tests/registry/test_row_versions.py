"""A version with a processor, as MLflow loads and serves it."""

import base64
import os
import subprocess
import urllib.error

import pandas as pd
import pytest
from mlflow import pyfunc
from mlflow.exceptions import MlflowException

from tests.registry.conftest import export, register
from tests.registry.test_serving import bare_environment, serving
from trainrelay.cli.commands import inspect
from trainrelay.cli.commands.prune import prune
from trainrelay.cli.commands.rollback import rollback
from trainrelay.errors import Refused
from trainrelay.export.launch import try_export_settings
from trainrelay.runs import lifecycle

pytestmark = pytest.mark.xdist_group("registry")

DATA = """
    import user_code

    class Rows(user_code.Points):
        def raw(self, index):
            values = self[index][0].numpy()
            return {"first": values[0], "rest": values[1:].tobytes()}
"""
PROCESSOR = """
    from pathlib import Path
    import numpy as np
    import xxhash

    (Path(__file__).parent / "ran").touch()

    class Served:
        fields = {"first": "number?", "rest": "bytes", "visits": "integer?", "code": "string?"}

        def __init__(self, classes, scale=1):
            self.classes, self.scale = classes, scale

        def preprocess(self, rows):
            values = [[row["first"] or 0, *np.frombuffer(row["rest"], "f4")] for row in rows]
            return np.array(values) * self.scale

        def postprocess(self, outputs, rows):
            note = (Path(__file__).parent / "note.txt").read_text()
            return [
                {"label": self.classes[each.argmax()], "by": f"CODE {note}"}
                | {"seen": [row["visits"], row["code"]]}
                for each, row in zip(outputs["output"], rows)
            ]
"""
WITH_PROCESSOR = (
    "data.val={target: 'with_rows:Rows', args: {name: val}}",
    "processor={target: 'served:Served', args: {classes: $dataset.classes}, files: note.txt}",
)
REST = pd.array([1, 0, 0, 0, 0], "f4").to_numpy().tobytes()


def write(registry, code="old", note="one"):
    registry.project.write("with_rows.py", DATA)
    registry.project.write("served.py", PROCESSOR.replace("CODE", code))
    registry.project.write("note.txt", note)


def version_of(registry, *overrides, new_code=False):
    """A run's version. The run is resumed if it exists."""
    own = (
        "warm_start=null",
        "train.steps=30",
        "train.optimizer.args.lr=0.1",
        f'name="{registry.name}"',
        *WITH_PROCESSOR,
    )
    if registry.project.store.search(registry.name):
        context = lifecycle.reopen(registry.project.store, registry.name, overrides, new_code)
    else:
        context = registry.project.train(*own, *overrides, id=registry.name)
    return register(context, export(context))


@pytest.mark.slow
def test_a_version_is_its_processor_too_and_each_runs_its_own_code(registry):
    write(registry)
    assert version_of(registry) == version_of(registry, "processor.optional=true") == 1
    write(registry, note="two")
    assert version_of(registry) == 2
    write(registry, code="new", note="two")
    assert version_of(registry) == 2  # the run keeps its stored code
    assert version_of(registry, new_code=True) == 3
    assert version_of(registry, "processor=null") == 4

    models = [pyfunc.load_model(str(registry.folder(version))) for version in (1, 2, 3)]
    answers = [each.predict([{"rest": REST}])[0]["by"] for each in models]
    assert answers == ["old one", "old two", "new two"]
    table = pd.DataFrame({"rest": [REST] * 40, "first": [5, None] * 20, "else": 0})
    table["visits"] = pd.array([3, None] * 20, "Int64")
    found = [(each["label"], each["seen"]) for each in models[0].predict(table)]
    assert found == [("a", [3, None]), ("b", [None, None])] * 20
    with pytest.raises(MlflowException, match="row 1: the field first should be a finite number"):
        models[0].predict([{"rest": REST, "first": 1}, {"rest": REST, "first": "one"}])


def test_only_loading_a_version_runs_its_code(registry, tmp_path):
    write(registry)
    versions = [version_of(registry), version_of(registry, "processor.requirements=rich")]
    assert all(registry.promote(each, force=True).promoted for each in versions)
    for mark in registry.project.root.rglob("ran"):
        mark.unlink()

    run = registry.name
    results = [inspect.show(), inspect.show(run), inspect.verify(run), rollback(registry.name)]
    results += [inspect.weights(run, output=tmp_path / "w"), prune(registry.name, keep_versions=1)]
    assert not any(each.error for each in results) and registry.champion() == 1
    assert not list(registry.project.root.rglob("ran"))
    assert pyfunc.load_model(str(registry.folder(1))).predict([{"rest": REST}])[0]["label"] == "b"
    assert list(registry.project.root.rglob("ran"))


@pytest.mark.slow
def test_it_is_served_with_only_mlflow_and_onnx_runtime(registry, tmp_path):
    write(registry)
    version = version_of(registry)
    requirements = (registry.folder(version) / "requirements.txt").read_text()
    names = [each.partition("==")[0] for each in requirements.split()]
    assert names == ["mlflow", "onnxruntime", "xxhash"]
    commands = bare_environment(tmp_path / "bare", *names[2:])
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["PATH"] = f"{commands}{os.pathsep}{os.defpath}"
    environment["MLFLOW_TRACKING_URI"] = registry.model.connection.uri
    for module in ("torch", "trainrelay"):
        assert subprocess.run(
            [commands / "python", "-c", f"import {module}"], env=environment
        ).returncode

    rest = base64.b64encode(REST).decode()
    rows = [{"rest": rest, "first": 5, "visits": 3, "code": "007", "else": []}, {"rest": rest}]
    with serving(f"models:/{registry.name}/{version}", environment, tmp_path / "log") as predict:
        expected = [
            {"label": "a", "by": "old one", "seen": [3, "007"]},
            {"label": "b", "by": "old one", "seen": [None, None]},
        ]
        assert predict({"dataframe_records": rows}) == expected
        assert predict({"dataframe_split": {"columns": ["rest"], "data": [[rest]]}}) == expected[1:]
        assert predict({"inputs": rows}) == expected
        with pytest.raises(urllib.error.HTTPError) as refusal:
            predict({"dataframe_records": [{"rest": "not base64!"}]})
        assert refusal.value.code == 400
        assert "the field rest should be bytes, as base64" in refusal.value.read().decode()


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("processor.args.scale=2", "in row 0, the input 'input' has"),
        ("processor.args.classes=[a, c, b]", "gets the label '[bc]'"),
    ],
)
def test_a_wrong_processor_is_refused_before_training(registry, override, says):
    write(registry)
    trains = "warm_start=null", "train.epochs=1"
    context = registry.project.open(*trains, *WITH_PROCESSOR, override, id=registry.name)
    with pytest.raises(Refused, match=f"(?s)refused before training.*{says}"):
        try_export_settings(context)
