import math

import pytest
import torch

from tests.model_zoo.samples import coco_folder
from trainrelay.errors import RecipeError
from trainrelay.model_zoo import coco
from trainrelay.model_zoo.detection import Detection, mask_rcnn


@pytest.fixture
def batch(tmp_path):
    data = coco.prepare(coco_folder(tmp_path, 2), val_annotations="annotations.json")
    return coco.collate(list(coco.Coco(tmp_path, data["val"], data["classes"], size=64)))


def scores(objective, outputs, batch):
    metrics = objective.metrics()
    objective.score(metrics, outputs, batch)
    return {name: float(value) for name, value in metrics["map"].compute().items()}


def detections(batch, mask):
    return [
        {
            "boxes": one["boxes"],
            "labels": one["labels"],
            "scores": torch.ones(1),
            "masks": mask(one),
        }
        for one in batch[1]
    ]


@pytest.mark.parametrize(
    "mask", [lambda _: torch.ones(1, 1, 28, 28), lambda one: one["masks"][:, None].float()]
)
def test_masks_are_scored_inside_their_boxes_or_at_full_size(batch, mask):
    found = scores(Detection(), detections(batch, mask), batch)
    assert (found["map"], found["map_50"]) == (1, 1)
    assert found["mask_map"] > 0.75


def test_wrong_class_and_empty_mask_lose_their_scores(batch):
    outputs = detections(batch, lambda _: torch.zeros(1, 1, 28, 28))
    outputs[0]["labels"] = outputs[1]["labels"]
    outputs[0]["scores"] /= 2
    assert scores(Detection(), outputs, batch) == {"map": 0.5, "map_50": 0.5, "mask_map": 0}
    assert scores(Detection(masks=False), outputs, batch) == {"map": 0.5, "map_50": 0.5}


def test_finding_nothing_scores_zero(batch):
    outputs = detections(batch, lambda _: torch.zeros(1, 1, 28, 28))
    nothing = [{key: value[:0] for key, value in found.items()} for found in outputs]
    assert scores(Detection(), nothing, batch) == {"map": 0, "map_50": 0, "mask_map": 0}


def test_every_detection_is_scored_unless_a_limit_is_given():
    corners = torch.cartesian_prod(torch.arange(15.0), torch.arange(10.0)) * 4
    target = {"boxes": torch.cat([corners, corners + 3], 1), "labels": torch.ones(150).long()}
    outputs, batch = [target | {"scores": torch.linspace(1, 0.5, 150)}], ([None], [target])
    assert scores(Detection(masks=False), outputs, batch) == {"map": 1, "map_50": 1}
    for limit in (100, 120):
        found = scores(Detection(masks=False, max_detections=limit), outputs, batch)
        assert found == pytest.approx({"map": limit / 150, "map_50": limit / 150}, abs=0.01)


def test_nothing_to_find_gives_no_score(batch):
    for target in batch[1]:
        target["iscrowd"][:] = 1
    found = scores(Detection(), detections(batch, lambda _: torch.ones(1, 1, 28, 28)), batch)
    assert [math.isnan(value) for value in found.values()] == [True] * 3


def test_crowds_are_not_trained_on(batch):
    batch[1][0]["iscrowd"][0] = 1
    counts = Detection().loss(lambda _, targets: [len(one["masks"]) for one in targets], batch)
    assert counts == [0, 1]


def test_batch_weighs_as_its_images(batch):
    assert Detection().weight(batch) == 2


def test_unknown_backbone_is_refused():
    with pytest.raises(RecipeError, match="did you mean resnet18"):
        mask_rcnn(2, backbone="resnet-18")
