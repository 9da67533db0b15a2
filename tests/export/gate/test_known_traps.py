"""Models that PyTorch's ONNX exporters get wrong: what ships is right, or nothing does."""

import pytest
import torch

from tests.export import models

SQUARES = ("Rows", {"shape": [1, 4, 4]})
DETECTION = {"collate": "listed", "objective": "Boxes"}
PICTURES = ("Pictures", {"count": 6})


def test_a_pool_that_every_exporter_gets_wrong_is_refused_at_its_line(ship, line_of):
    shipped = ship("SumPool", SQUARES)
    assert not shipped.passed
    assert [each["exporter"] for each in shipped.report["refusals"]] == [
        "dynamo",
        "trace",
        "script",
    ]
    refusal = shipped.refusal("dynamo")
    assert "output has" in refusal["problem"] and "in row 0 of the data" in refusal["problem"]
    place = line_of(models.SumPool, "avg_pool2d")
    assert refusal["diverges_at"] == f"{place}, in the result of avg_pool2d"
    assert place in shipped.text and "in another way" in shipped.text
    assert shipped.report["errors"]["output"] > 0.01


@pytest.mark.parametrize("format", ["torchscript", "pt2"])
def test_the_same_pool_ships_in_torchs_own_formats(ship, format):
    ship("SumPool", SQUARES, format=format).assert_right()


@pytest.mark.parametrize("scale", [1e8, 1e-12])
def test_a_wrong_file_is_refused_at_any_scale_of_logits(ship, scale):
    assert not ship(("Scaled", {"inner": "SumPool", "scale": scale}), SQUARES, only="trace").passed


@pytest.mark.parametrize("format", ["onnx", "torchscript", "pt2"])
def test_dropout_that_stays_on_is_refused_at_its_line(ship, line_of, format):
    shipped = ship("AlwaysDropout", format=format)
    assert not shipped.passed
    assert shipped.refusal()["diverges_at"].startswith(line_of(models.AlwaysDropout, "dropout("))
    assert "training=self.training" in shipped.text


def test_a_write_through_a_view_ships(ship):
    ship("WritesThroughView").assert_right()


def test_a_trace_that_loses_a_write_through_a_view_is_refused(ship):
    shipped = ship("WritesThroughView", only="trace")
    assert not shipped.passed
    assert shipped.refusal("trace")["diverges_at"].startswith("models.py:")


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_len_as_the_batch_size_ships_for_every_batch_size(ship, format):
    ship("LenAsBatch", format=format).assert_right()


def test_a_trace_that_fixes_len_is_refused_at_its_line(ship, line_of):
    shipped = ship("LenAsBatch", only="trace")
    assert not shipped.passed
    assert shipped.refusal("trace")["diverges_at"].startswith(line_of(models.LenAsBatch, "len(x)"))
    assert "Look for len()" in shipped.text


def test_an_encoder_ships_for_other_lengths_though_validation_has_batches_of_one(ship):
    shipped = ship("Encoder", "Sentences", "data.val_batch_size=1", collate="pad")
    shipped.assert_right()
    shipped.assert_right(shortest=1, longest=30)
    assert shipped.shapes("inputs") == {"tokens": ["batch", "tokens_1"]}


def test_a_traced_encoder_does_not_ship_for_one_length_only(ship):
    shipped = ship("Encoder", "Sentences", collate="pad", only="trace")
    assert not shipped.passed
    assert "fails on inputs of shape" in shipped.text


def test_faster_rcnn_ships_for_one_image_when_the_recipe_says_so(ship):
    shipped = ship("faster_rcnn", PICTURES, batch_size=1, **DETECTION)
    assert shipped.shapes("inputs") == {"images": [3, "images_1", "images_2"]}
    assert shipped.shapes("outputs") == {
        "boxes": ["boxes_0", 4],
        "labels": ["labels_0"],
        "scores": ["scores_0"],
    }
    shipped.assert_right(sizes=[1])
    shipped.assert_right_on([torch.rand(3, 57, 35)])
    assert shipped.report["metrics"]["export"]["boxes"] > 2


def test_faster_rcnn_is_refused_for_batches(ship):
    shipped = ship("faster_rcnn", PICTURES, **DETECTION)
    assert not shipped.passed
    assert "export.batch_size: 1" in shipped.text


@pytest.mark.parametrize(
    ("model", "data", "collate"),
    [
        ("resnet18", ("Rows", {"shape": [3, 32, 32], "count": 16}), None),
        ("vit", ("Rows", {"shape": [3, 16, 16]}), None),
        ("Lstm", "Sentences", "pad"),
        ("Encoder", "Sentences", "pad"),
    ],
)
def test_common_models_pass_with_large_and_small_logits_too(ship, model, data, collate):
    shipped = ship(("AtThreeScales", {"inner": model}), data, collate=collate)
    shipped.assert_right()
    assert list(shipped.report["errors"]) == ["logits", "large", "small"]
    assert max(shipped.report["errors"].values()) < 1e-4
    assert shipped.report["notes"] == []


@pytest.mark.parametrize("scale", [1e8, 1e-12])
def test_the_metric_matches_at_any_scale_of_logits(ship, scale):
    model = ("Scaled", {"inner": "Lstm", "scale": scale})
    ship(model, "Sentences", collate="pad", only="trace").assert_right()


def test_an_lstm_with_packed_sequences_passes(ship):
    ship("PackedLstm", "Sentences", collate="pad_with_lengths").assert_right()


@pytest.mark.parametrize(
    ("model", "data", "collate"),
    [
        ("vit", ("Rows", {"shape": [3, 16, 16]}), None),
        ("Lstm", "Sentences", "pad"),
        ("Encoder", "Sentences", "pad"),
    ],
)
def test_common_models_pass_as_torchscript(ship, model, data, collate):
    ship(model, data, collate=collate, format="torchscript").assert_right()
