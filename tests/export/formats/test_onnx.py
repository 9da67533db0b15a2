"""The settings that only ONNX has."""

import onnx
import pytest

from trainrelay.export.formats import onnx as onnx_format
from trainrelay.export.formats.fp16 import to_fp16

SQUARES = ("Rows", {"shape": [1, 6, 6]})


@pytest.mark.parametrize("opset", [13, 21])
def test_the_file_has_the_opset_that_was_asked_for(ship, opset):
    shipped = ship("Pooled", SQUARES, opset=opset)
    shipped.assert_right()
    imports = onnx.load(shipped.folder / "model.onnx").opset_import
    assert [each.version for each in imports if not each.domain] == [opset]
    assert shipped.metadata["opset"] == opset


def test_an_opset_that_nothing_can_write_is_refused(ship):
    shipped = ship("Linear", opset=99)
    assert not shipped.passed
    assert "export.opset" in shipped.text


@pytest.mark.parametrize("only", ["dynamo", "trace"])
def test_weights_are_in_the_file_or_above_the_limit_beside_it(ship, monkeypatch, tmp_path, only):
    wide = ("Linear", {"features": 500}), ("Rows", {"shape": [500]})
    assert list(ship(*wide, only=only).report["files"]) == ["metadata.json", "model.onnx"]
    monkeypatch.setattr(onnx_format, "ONE_FILE_BYTES", 5000)
    (tmp_path / "model.onnx.data").write_text("an older export in the user's folder")
    shipped = ship(*wide, only=only)
    assert list(shipped.metadata["files"]) == ["model.onnx", "model.onnx.data"]
    assert (shipped.folder / "model.onnx").stat().st_size < 2000 < 6000 < shipped.report["bytes"]
    shipped.folder = shipped.folder.rename(tmp_path / "moved")
    shipped.assert_right()


@pytest.mark.parametrize("only", ["dynamo", "trace"])
def test_fp16_halves_the_weights_and_keeps_the_interface(ship, only):
    shipped = ship(("Linear", {"features": 500}), ("Rows", {"shape": [500]}), fp16=True, only=only)
    shipped.assert_right(tolerance=1e-2)
    assert 3000 < shipped.report["bytes"] < 4500
    assert shipped.report["tolerance"] == 1e-2 and shipped.metadata["fp16"]
    assert "says nothing of fp16 on a GPU" in shipped.text


@pytest.mark.parametrize("only", ["dynamo", "trace"])
def test_fp16_works_above_the_size_that_can_be_serialised(ship, monkeypatch, only):
    """The limit of 2 GiB is scaled down to 5,000 bytes."""
    infer_shapes = onnx.shape_inference.C.infer_shapes

    def with_limit(serialised, *options):
        assert len(serialised) < 5000, "the weights were serialised"
        return infer_shapes(serialised, *options)

    def convert_with_limit(model):
        with monkeypatch.context() as patch:
            patch.setattr(onnx.shape_inference.C, "infer_shapes", with_limit)
            return to_fp16(model)

    monkeypatch.setattr(onnx_format, "ONE_FILE_BYTES", 5000)
    monkeypatch.setattr(onnx_format, "to_fp16", convert_with_limit)
    wide = ("Linear", {"features": 2000}), ("Rows", {"shape": [2000]})
    shipped = ship(*wide, fp16=True, only=only)
    shipped.assert_right(tolerance=1e-2)
    assert (shipped.folder / "model.onnx.data").stat().st_size == 2000 * 3 * 2


def test_fp16_that_overflows_is_refused(ship):
    shipped = ship(("Scaled", {"inner": "Linear", "scale": 1e8}), fp16=True, only="trace")
    assert not shipped.passed
    assert "export.fp16" in shipped.text
