"""What holds for every format, and what it takes to add one."""

import zipfile
from typing import get_args

import pytest
import torch

from trainrelay.artifact.schema import RESERVED
from trainrelay.export.formats.base import Exporter, ExportFormat, create_format, module_runner
from trainrelay.recipe.export_formats import FORMATS, FormatSpec
from trainrelay.recipe.schema import ExportConfig, Format

EXPORTERS = [
    (name, exporter.name)
    for name in FORMATS
    for exporter in create_format(name, ExportConfig()).exporters
]


def write_graph(module, example, signature, path):
    torch.save(torch.fx.experimental.proxy_tensor.make_fx(module)(*example), path)


class FxFormat(ExportFormat):
    exporters = (Exporter("make_fx", write_graph, traces=True),)

    def load(self, path, signature):
        return [module_runner(torch.load(path, weights_only=False))]


def test_a_new_format_is_one_class_and_one_line_and_the_gate_checks_it(ship, monkeypatch):
    spec = FormatSpec("fx", f"{__name__}:FxFormat", ("model.fx",), "torch.load({!r})")
    monkeypatch.setitem(FORMATS, "fx", spec)
    shipped = ship("Linear", format="fx")
    assert (shipped.metadata["file"], shipped.metadata["exporter"]) == ("model.fx", "make_fx")
    assert shipped.report["rows"] == 24
    assert "fails on inputs of shape" in ship("LenAsBatch", format="fx").text


def test_the_recipe_and_the_reserved_names_follow_the_list():
    assert get_args(Format) == tuple(FORMATS)
    assert {spec.file for spec in FORMATS.values()} <= RESERVED


@pytest.mark.parametrize(
    ("model", "exporter"), [("Linear", "script"), ("Asserts", "trace")], ids=["script", "trace"]
)
def test_torchscript_is_scripted_or_else_traced(ship, model, exporter):
    shipped = ship(model, format="torchscript")
    shipped.assert_right()
    assert (shipped.metadata["exporter"], shipped.metadata["returns"]) == (exporter, "tensor")
    assert shipped.module(x=torch.zeros(2, 6)).shape == (2, 3)


@pytest.mark.parametrize(("format", "only"), EXPORTERS)
def test_no_shipped_file_holds_a_path_of_this_machine(ship, tmp_path, request, format, only):
    options = {"output": str(tmp_path / "out"), "preprocessing": {"table": str(tmp_path / "t.txt")}}
    shipped = ship(
        "Masked", "Sentences", collate="pad_with_mask", format=format, only=only, **options
    )
    contents = [(shipped.folder / name).read_bytes() for name in shipped.report["files"]]
    if format != "onnx":
        with zipfile.ZipFile(shipped.folder / shipped.report["file"]) as archive:
            # TorchScript names a member for each module, which is no path: __torch__/…/models.py.
            contents = [each.replace(b"__torch__/tests/export/models.py", b"") for each in contents]
            contents += map(archive.read, archive.namelist())
    assert len(contents) >= 2
    for path in (tmp_path.parent.name, request.config.rootpath, "site-packages", "models.py"):
        assert not any(str(path).encode() in content for content in contents), path
