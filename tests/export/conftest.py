"""Exports in this process, and runs what ships as a consumer would."""

import gc
import inspect
import itertools
import json
from functools import cached_property
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import default_collate

from trainrelay import torch_compat, tree
from trainrelay.build import build_objective, build_validation_data
from trainrelay.evaluation.evaluator import InferenceStrategy
from trainrelay.evaluation.evidence import EvidenceRecorder
from trainrelay.export import report_text
from trainrelay.export.export_model import ExportSource, export_model
from trainrelay.export.formats.base import create_format
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import load

MODELS, DATA = "tests.export.models", "tests.export.data"


class Shipped:
    def __init__(self, builder, model, report, folder):
        self.builder, self.model, self.report, self.folder = builder, model, report, folder
        self.passed, self.text = report["passed"], report_text.summary(report)
        assert self.passed == bool(report["files"]) == bool(report["file"])

    @property
    def metadata(self):
        assert self.passed, self.text
        return json.loads((self.folder / "metadata.json").read_text())

    def shapes(self, side):
        return {each["name"]: each["shape"] for each in self.metadata["signature"][side]}

    def refusal(self, exporter=None):
        [found] = [each for each in self.report["refusals"] if each["exporter"] == exporter]
        return found

    @cached_property
    def session(self):
        import onnxruntime

        file = self.folder / self.metadata["file"]
        return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    @cached_property
    def module(self):
        file = self.folder / self.metadata["file"]
        return (
            torch.export.load(file).module()
            if file.suffix == ".pt2"
            else torch_compat.jit_load(file)
        )

    def run(self, tensors):
        if self.report["format"] != "onnx":
            return tree.tensors(self.module(*tensors))
        feed = dict(zip(self.shapes("inputs"), (each.numpy() for each in tensors), strict=True))
        return list(map(torch.from_numpy, self.session.run(list(self.shapes("outputs")), feed)))

    @torch.no_grad()
    def assert_right_on(self, *args, tolerance=1e-4, **kwargs):
        expected = tree.tensors(self.model(*args, **kwargs))
        for got, want in zip(self.run(tree.tensors((args, kwargs))), expected, strict=True):
            scale = float(want.float().abs().max()) if want.numel() else 0
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance * scale)

    def assert_right(self, sizes=(1, 2, 7), tolerance=1e-4, **data_args):
        """On rows of another seed than the gate saw."""
        data = self.builder.recipe.data
        rows = self.builder.build("data", "val" if data.val else "train")
        vars(rows).update(seed=99, **data_args)
        collate = self.builder.build("data", "collate") or default_collate
        for size in sizes:
            args, kwargs = self.builder.build("objective").inputs(
                collate([rows[index] for index in range(size)])
            )
            self.assert_right_on(*args, tolerance=tolerance, **kwargs)


def code(module, spec):
    name, args = (spec, {}) if isinstance(spec, str) else spec
    nested = {key: code(module, value) if key == "inner" else value for key, value in args.items()}
    return {"target": f"{module}:{name}", "args": nested}


def recorder_for(builder, model):
    """So that no model here is refused for its evidence, unless a test means it to be."""
    cpu, recipe = torch.device("cpu"), builder.recipe
    data = build_validation_data(builder, "val" if recipe.data.val else "train")
    return EvidenceRecorder(
        recipe,
        data,
        build_objective(builder.with_values(model=model), cpu),
        model,
        InferenceStrategy(cpu),
    )


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """A model or data set is a name in models.py or data.py, or a name and its arguments."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()
    tf32 = torch.backends.cudnn.allow_tf32

    def ship(
        model,
        data="Rows",
        *overrides,
        collate=None,
        objective=None,
        format="onnx",
        only=None,
        metrics=None,
        evidence=EvidenceRecorder.record,
        scanned=None,
        **export,
    ):
        """`only` leaves out the other exporters, where they add nothing but seconds."""
        recipe = {
            "name": "case",
            "model": code(MODELS, model),
            "data": {"train": code(DATA, data), "val": code(DATA, data), "batch_size": 8},
            "train": {"epochs": 1},
            "export": {"provider": "cpu", **export},
        }
        if collate:
            recipe["data"]["collate"] = {"ref": f"{DATA}:{collate}"}
        if objective:
            recipe["objective"] = code(DATA, objective)
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        loaded = load(tmp_path / "recipe.yaml", overrides)
        builder = Builder(loaded, loaded.stages[0])
        torch.manual_seed(7)
        trained = builder.build("model").eval()
        (folder := tmp_path / f"export-{next(numbers)}").mkdir()
        recorded = evidence(recorder_for(builder, trained), trained)
        checkpoint = SimpleNamespace(step=5, sha256="f" * 64, metrics=metrics or {})
        source = ExportSource("a-run", checkpoint, trained.state_dict(), recorded)
        with monkeypatch.context() as patch:
            if only:
                format_class = type(create_format(format, builder.recipe.export))
                kept = [each for each in format_class.exporters if each.name in only.split()]
                patch.setattr(format_class, "exporters", kept)
            report = export_model(builder, source, format, folder, scanned or {})
        torch.backends.mha.set_fastpath_enabled(True)
        return Shipped(builder, trained, json.loads(json.dumps(report, allow_nan=False)), folder)

    # An exporter makes so many objects that the collector would walk every library again and again.
    gc.freeze()
    yield ship
    gc.unfreeze()
    torch.backends.mha.set_fastpath_enabled(True)
    torch.backends.cudnn.allow_tf32 = tf32


@pytest.fixture
def line_of():
    """Where `text` is in a model's source, as a report names it."""

    def line_of(function, text):
        lines, first = inspect.getsourcelines(function)
        return f"models.py:{first + next(i for i, line in enumerate(lines) if text in line)}"

    return line_of
