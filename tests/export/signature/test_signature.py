"""The names, types and shapes of a file's inputs and outputs, whichever exporter wrote it."""

import pytest
import torch

from trainrelay.errors import RecipeError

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
        assert fixed(stated(shipped.session.get_outputs())) == fixed(shipped.shapes("outputs"))
    else:
        tokens = torch.ones(2, 4, dtype=torch.int64)
        assert list(shipped.module(tokens, tokens > 0)) == ["logits", "hidden"]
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


def test_the_recipe_may_give_the_names(ship):
    names = {"input_names": ["pixels"], "output_names": ["scores", "map"]}
    shipped = ship("Pooled", SQUARES, only="trace", **names)
    shipped.assert_right()
    assert stated(shipped.session.get_inputs()) == {"pixels": ["batch", 1, 6, 6]}
    assert list(shipped.shapes("outputs")) == ["scores", "map"]


@pytest.mark.parametrize("names", [["one"], ["a", "a"], ["a b", "c"], ["image", "c"], ["if", "c"]])
def test_bad_names_are_an_error_in_the_recipe(ship, names):
    with pytest.raises(
        RecipeError,
        match="output_names should be 2 different identifiers, in place of output_0, output_1",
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
        assert fixed(stated(shipped.session.get_outputs())) == fixed(shipped.shapes("outputs"))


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
