"""The champion's outputs in the challenger's terms, with the zoo's own processors."""

import io
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from trainrelay.artifact.processor_runtime import Processor
from trainrelay.evaluation.scores import Batch
from trainrelay.export.reference_model import Row
from trainrelay.model_zoo.detection import Detection
from trainrelay.model_zoo.objectives import Segmentation
from trainrelay.model_zoo.processors.images import Detector, ImageSegmenter
from trainrelay.registry.decision import ScoredVersion
from trainrelay.registry.scoring.added_classes import ClassShares
from trainrelay.registry.scoring.batches import SharedBatch
from trainrelay.registry.scoring.predictor import Contestant
from trainrelay.registry.scoring.translation import Incomparable, Translator


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def version(instance, fields, **shapes):
    outputs = [
        {"name": name, "dtype": "int64" if name == "labels" else "float32", "shape": shape}
        for name, shape in shapes.items()
    ]
    metadata = {
        "classes": instance.classes,
        "signature": {"outputs": outputs},
        "processor": {"prediction_fields": fields, "sha256": str(id(instance))},
    }
    artifact = SimpleNamespace(metadata=metadata, load_processor=lambda: Processor(instance))
    return Contestant(ScoredVersion(1), artifact)


def batch_of(data, structure, size=(60, 45)):
    Image.new("RGB", size).save(file := io.BytesIO(), "PNG")
    shared = SharedBatch([Row(7, None)], [], lambda _: [{"image": file.getvalue()}], structure)
    return Batch(0, data, shared)


def segmenter(classes, size, kind=ImageSegmenter):
    fields = ["width", "height", "classes", "mask"]
    return version(kind(classes, size), fields, logits=["batch", len(classes), size, size])


def segment(challenger, base_rates=None):
    logits = random(1, 2, 8, 8) - 0.5
    translate = Translator(segmenter("ab", 8), challenger, Segmentation(3))
    translate.base_rates = base_rates
    batch = batch_of((None, torch.zeros(1, 16, 16)), torch.empty(0))
    return logits, translate({"logits": logits}, [], batch)


@pytest.mark.parametrize("base_rates", [None, ClassShares(torch.tensor([0.1, 0.1, 0.8]), True)])
def test_segmentation_may_grow_in_size_and_in_classes(base_rates):
    logits, translated = segment(segmenter("abc", 16), base_rates)
    expected = torch.nn.functional.interpolate(logits, 16, mode="bilinear")
    assert translated.shape == (1, 3, 16, 16)
    assert torch.equal(translated.argmax(1), expected.argmax(1))


class Mirrored(ImageSegmenter):
    def postprocess(self, outputs, rows):
        return super().postprocess({"logits": outputs["logits"][..., ::-1]}, rows)


def test_masks_that_the_processors_read_otherwise_are_not_compared():
    with pytest.raises(Incomparable, match=r"read the outputs alike.*`mask` for row 7"):
        segment(segmenter("abc", 16, Mirrored))


def detector(classes, size):
    shapes = {"boxes": ["n", 4], "labels": ["n"], "scores": ["n"], "masks": ["n", 1, 4, 4]}
    return version(Detector(classes, size), ["width", "height", "detections"], **shapes)


def detect(objective):
    # Eighths of a pixel lie exactly between two hundredths, where rounding is least stable.
    corners = (random(200, 2, 2) * 45 * 8).round().sort(1).values / 8
    found = {
        "boxes": corners.flatten(1),
        "labels": torch.arange(200) % 3 + 1,
        "scores": random(200),
        "masks": random(200, 1, 4, 4),
    }
    translate = Translator(detector("_bcd", 60), detector("_abcd", 76), objective)
    batch = batch_of(([torch.empty(3, 57, 76)], None), [found])
    return found, translate(found, [torch.empty(3, 45, 60)], batch)[0]


def test_detection_may_grow_in_size_and_in_classes():
    found, translated = detect(Detection())
    assert torch.equal(translated["labels"], found["labels"] + 1)
    assert torch.allclose(translated["boxes"].float(), found["boxes"] * 76 / 60)


def test_boxes_of_another_size_are_not_compared_unless_the_objective_aligns_them():
    with pytest.raises(Incomparable, match="another `detections`"):
        detect(object())


def test_outputs_that_cannot_be_paired_are_not_compared():
    with pytest.raises(Incomparable, match=r"\(logits\) cannot stand in"):
        Translator(segmenter("_bcd", 8), detector("_bcd", 8), Detection())
