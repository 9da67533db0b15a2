"""Interfaces, formats and their settings."""

import zipfile

import onnx
import pytest
import torch

from trainrelay.errors import RecipeError
from trainrelay.export.formats import onnx_file

WAYS = [
    ("onnx", "dynamo"),
    ("onnx", "trace"),
    ("torchscript", "trace"),
    ("pt2", "torch.export"),
]
every_way = pytest.mark.parametrize(("format", "only"), WAYS)
SQUARES = ("Rows", {"shape": [1, 6, 6]})


def stated(values):
    return {each.name: each.shape for each in values}


def fixed(shapes):
    return {name: [isinstance(n, int) and n for n in shape] for name, shape in shapes.items()}


@every_way
def test_keyword_inputs_and_dict_outputs_keep_their_names(ship, format, only):
    shipped = ship("Masked", "Sentences", collate="pad_with_mask", format=format, only=only)
    shipped.assert_right(shortest=1, longest=15)
    assert shipped.metadata["signature"] == {
        "inputs": [
            {"name": "input_ids", "dtype": "int64", "shape": ["batch", "input_ids_1"]},
            {"name": "attention_mask", "dtype": "bool", "shape": ["batch", "attention_mask_1"]},
        ],
        "outputs": [
            {"name": "logits", "dtype": "float32", "shape": ["batch", 3]},
            {"name": "hidden", "dtype": "float32", "shape": ["batch", "hidden_1", 4]},
        ],
    }
    assert shipped.metadata["checked_sizes"]["attention_mask_1"] == [1, 36]
    if format == "onnx":
        assert fixed(stated(shipped.session().get_outputs())) == fixed(shipped.shapes("outputs"))
    else:
        tokens = torch.ones(2, 4, dtype=torch.int64)
        assert list(shipped.module()(tokens, tokens > 0)) == ["logits", "hidden"]
        assert shipped.metadata["returns"] == "dict"


@every_way
def test_nested_inputs_and_dataclass_outputs_are_named_by_their_keys(ship, format, only):
    shipped = ship("Structured", collate="nested", format=format, only=only)
    shipped.assert_right()
    assert list(shipped.shapes("inputs")) == ["sides_left", "sides_right", "positive"]
    assert list(shipped.shapes("outputs")) == ["logits", "parts_0", "parts_1"]
    assert shipped.report["notes"] == ["outputs that are no tensors are left out: version"]


@every_way
def test_clashing_names_repeated_outputs_and_an_unused_input(ship, format, only):
    shipped = ship("AwkwardNames", collate="nested", format=format, only=only)
    shipped.assert_right()
    assert list(shipped.shapes("inputs")) == ["input_left", "input_right", "unused"]
    assert list(shipped.shapes("outputs")) == [
        *("relu", "weight", "class_output", "input_left_output")
    ]


@pytest.mark.parametrize(
    ("model", "exporter"), [("Linear", "script"), ("Asserts", "trace")], ids=["script", "trace"]
)
def test_torchscript_is_scripted_or_else_traced(ship, model, exporter):
    shipped = ship(model, format="torchscript")
    shipped.assert_right()
    assert (shipped.metadata["exporter"], shipped.metadata["returns"]) == (exporter, "tensor")
    assert shipped.module()(x=torch.zeros(2, 6)).shape == (2, 3)


def test_the_recipe_may_give_the_names(ship):
    names = {"input_names": ["pixels"], "output_names": ["scores", "map"]}
    shipped = ship("Pooled", SQUARES, only="trace", **names)
    shipped.assert_right()
    assert stated(shipped.session().get_inputs()) == {"pixels": ["batch", 1, 6, 6]}
    assert list(shipped.shapes("outputs")) == ["scores", "map"]


@pytest.mark.parametrize("names", [["one"], ["a", "a"], ["a b", "c"], ["image", "c"], ["if", "c"]])
def test_bad_names_are_an_error_in_the_recipe(ship, names):
    with pytest.raises(
        RecipeError, match="2 different identifiers, in place of output_0, output_1"
    ):
        ship("Pooled", SQUARES, output_names=names)


@every_way
def test_axes_that_the_recipe_names_are_dynamic_and_tried(ship, format, only):
    dynamic = {"image": {0: "n", 2: "height", -1: "width"}}
    shipped = ship("Pooled", SQUARES, dynamic=dynamic, format=format, only=only)
    assert shipped.shapes("inputs") == {"image": ["batch", 1, "height", "width"]}
    assert shipped.shapes("outputs")["output_1"] == ["batch", 3, "output_1_2", "output_1_3"]
    assert shipped.metadata["checked_sizes"]["width"] == [1, 24]
    shipped.assert_right_on(torch.randn(7, 1, 11, 4))
    if format == "onnx":
        assert fixed(stated(shipped.session().get_outputs())) == fixed(shipped.shapes("outputs"))


def test_an_axis_that_the_model_cannot_vary_is_refused(ship):
    shipped = ship("Linear", dynamic={"x": {1: "width"}}, only="trace")
    assert "runs at no other size of width" in shipped.text


@pytest.mark.parametrize(
    ("dynamic", "problem"),
    [({"imag": {2: "h"}}, "did you mean image"), ({"image": {4: "h"}}, "has only 4 axes")],
)
def test_an_axis_that_does_not_exist_is_an_error_in_the_recipe(ship, dynamic, problem):
    with pytest.raises(RecipeError, match=problem):
        ship("Pooled", SQUARES, dynamic=dynamic)


def test_the_batch_axis_need_not_come_first(ship):
    shipped = ship("TimeFirst", "Sentences", collate="time_first", only="trace")
    assert shipped.shapes("inputs") == {"tokens": ["tokens_0", "batch"]}
    shipped.assert_right()


def test_a_model_for_one_sample_is_refused_by_default(ship):
    shipped = ship("OneAtATime")
    assert not shipped.passed
    assert "export.batch_size: 1" in shipped.text


@every_way
def test_a_model_for_one_sample_shows_it_in_its_signature(ship, format, only):
    shipped = ship("OneAtATime", batch_size=1, format=format, only=only)
    assert (shipped.shapes("inputs"), shipped.shapes("outputs")) == (
        {"x": [1, 6]},
        {"output": [1, 3]},
    )
    shipped.assert_right(sizes=[1])


@pytest.mark.parametrize("only", ["dynamo", "trace"])
def test_a_count_of_boxes_is_dynamic_though_the_data_never_varies_it(ship, only):
    options = {"collate": "listed", "objective": "Boxes", "batch_size": 1, "only": only}
    shipped = ship(("Spots", {"threshold": -5.0}), ("Rows", {"shape": [3, 32, 32]}), **options)
    assert shipped.shapes("outputs") == {"boxes": ["boxes_0", 4], "scores": ["scores_0"]}
    shipped.assert_right(sizes=[1])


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
    monkeypatch.setattr(onnx_file, "ONE_FILE_BYTES", 5000)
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


def test_fp16_that_overflows_is_refused(ship):
    shipped = ship(("Scaled", {"inner": "Linear", "scale": 1e8}), fp16=True, only="trace")
    assert not shipped.passed
    assert "export.fp16" in shipped.text


def test_prepare_may_change_the_model_in_place(ship):
    prepare = {"target": "tests.export.models:double_the_head", "args": {"factor": 3}}
    shipped = ship("Linear", prepare=prepare, only="trace")
    shipped.model.head.weight.data *= 3
    shipped.assert_right()


def test_prepare_may_return_a_part_that_the_objective_cannot_score(ship):
    shipped = ship("Linear", prepare={"target": "tests.export.models:only_the_head"}, only="trace")
    assert shipped.run([torch.zeros(5, 6)])[0].shape == (15,)
    assert "cannot score the prepared model" in shipped.text


def test_prepare_must_return_a_module(ship):
    with pytest.raises(RecipeError, match=r"export.prepare should return a torch.nn.Module"):
        ship("Linear", prepare={"target": "torch.nn:Module.state_dict"})


@pytest.mark.parametrize(("format", "only"), [*WAYS, ("onnx", "script"), ("torchscript", "script")])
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
