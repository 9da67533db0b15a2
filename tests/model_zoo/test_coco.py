import contextlib
import json

import numpy as np
import pycocotools.mask
import pytest
import torch
from torchvision.ops import masks_to_boxes

from tests.model_zoo.samples import coco_folder, save_sideways, scene
from trainrelay.errors import DataError
from trainrelay.model_zoo.coco import Coco, prepare


@pytest.fixture
def root(tmp_path):
    return coco_folder(tmp_path)


@contextlib.contextmanager
def edited(root, to="annotations.json"):
    content = json.loads((root / "annotations.json").read_text())
    yield content
    (root / to).write_text(json.dumps(content))


def load(root, **args):
    data = prepare(root, val_annotations="annotations.json")
    return Coco(root, data["train"], data["classes"], **{"size": 64} | args)


def plain(sample):
    image, target = sample
    return image.tolist(), {key: value.tolist() for key, value in target.items()}


def test_boxes_masks_and_image_agree_after_scaling_and_flips(root):
    torch.manual_seed(0)
    dataset, lefts = load(root, size=128, augment=True), []
    for image, target in dataset:
        assert max(image.shape) == 128
        assert ((image.amax(0) > 0.5) == target["masks"][0]).float().mean() > 0.99
        around = masks_to_boxes(target["masks"]) + torch.tensor([0, 0, 1, 1])
        torch.testing.assert_close(target["boxes"], around)
        assert dataset.classes[target["labels"]] == ("red" if image[0].max() > 0.5 else "blue")
        lefts.append(target["boxes"][0, 0])
    assert min(lefts) <= 20 < max(lefts)


def test_categories_are_matched_by_name_not_id(root):
    with edited(root, to="val.json") as content:
        for category in content["categories"]:
            category["id"] = 10 - category["id"]
        for annotation in content["annotations"]:
            annotation["category_id"] = 10 - annotation["category_id"]
    data = prepare(root, val_annotations="val.json")
    train, val = (Coco(root, data[split], data["classes"], 64) for split in ("train", "val"))
    assert data["classes"] == ["__background__", "blue", "red"]
    assert plain(val[0]) == plain(train[0])


def test_spaces_around_a_category_make_no_other_class(root):
    with edited(root, to="val.json") as content:
        content["categories"][0]["name"] = " red "
    data = prepare(root, annotations="val.json", val_annotations="annotations.json")
    assert data["classes"] == ["__background__", "blue", "red"]


def test_added_images_are_left_out_and_a_changed_box_is_noticed(root):
    data = prepare(root, val_fraction=0.3)
    assert len(data["train"]["files"]) + len(data["val"]["files"]) == 12

    def fingerprint():
        return Coco(root, data["train"], data["classes"]).fingerprint()

    before = fingerprint()
    coco_folder(root, count=15)
    assert fingerprint() == before
    with edited(root) as content:
        for annotation in content["annotations"]:
            annotation["bbox"][0] += 1
    assert fingerprint() != before
    coco_folder(root, count=1)
    with pytest.raises(DataError, match="no longer lists"):
        fingerprint()


def test_mistakes_in_added_images_do_not_stop_a_run_that_has_begun(root):
    data = prepare(root, val_fraction=0.3)
    before = Coco(root, data["train"], data["classes"]).fingerprint()
    with edited(coco_folder(root, count=15)) as content:
        content["annotations"][12]["bbox"][2] = -1
        content["annotations"][13]["category_id"] = 99
        content["annotations"][14]["image_id"] = 99
    assert Coco(root, data["train"], data["classes"]).fingerprint() == before


@pytest.mark.parametrize("compressed", [True, False])
def test_run_lengths_give_the_same_mask_as_polygons(root, compressed):
    clean = plain(load(root)[0])
    mask = np.asfortranarray(clean[1]["masks"][0], np.uint8)
    edges = np.flatnonzero(np.diff(mask.ravel("F"))) + 1
    counts = np.diff([0, *edges, mask.size]).tolist()
    if compressed:
        counts = pycocotools.mask.encode(mask)["counts"].decode()
    with edited(root) as content:
        content["annotations"][0]["segmentation"] = {"size": mask.shape, "counts": counts}
    assert plain(load(root)[0]) == clean


def test_stray_clicks_and_a_bom_change_nothing(root):
    clean = plain(load(root)[0])
    with edited(root) as content:
        first = content["annotations"][0]
        content["annotations"].append(first | {"bbox": [5, 5, 0, 0], "segmentation": [[5, 5]]})
        first["segmentation"].insert(0, [30, 30, 9, 9])
        first["image_id"] = "0"
    path = root / "annotations.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert plain(load(root)[0]) == clean


def test_sideways_photo_is_turned_only_if_it_was_labelled_upright(root):
    clean = plain(load(root)[0])
    save_sideways(scene(0)[0], root / "images/0.png")
    assert plain(load(root)[0]) == clean
    with edited(root) as content:
        content["images"][0] |= {"width": 64, "height": 40}
    assert torch.equal(load(root)[0][0], torch.tensor(clean[0]).rot90(1, (1, 2)))


def test_image_with_no_objects_has_empty_targets(root):
    with edited(root) as content:
        del content["annotations"][0]
    _, target = load(root)[0]
    assert (target["boxes"].shape, target["masks"].shape) == ((0, 4), (0, 64, 40))


def test_file_with_only_boxes_has_no_masks(root):
    with edited(root) as content:
        for annotation in content["annotations"]:
            annotation["segmentation"] = []
    assert prepare(root, val_fraction=0.3)["masks"] is False
    assert "masks" not in load(root)[0][1]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"bbox": [1, 2]}, "not a COCO file: annotations.0.bbox"),
        ("annotations", {"bbox": [9, 9, -2, 2]}, "annotations.0 has a bbox of negative size"),
        ("annotations", {"image_id": 99}, "image_id 99, which no image has"),
        ("annotations", {"category_id": 99}, "category_id 99, which no category has"),
        ("annotations", {"segmentation": []}, "0.png has a 'blue' with no segmentation"),
        ("annotations", {"segmentation": [[1] * 7]}, "odd number of coordinates"),
        ("annotations", {"segmentation": {"size": [2, 2], "counts": [4]}}, "mask of another size"),
        ("images", {"id": 1}, "another image has the id or name of 0.png"),
        ("images", {"file_name": "gone.png"}, "lists gone.png, but there is no"),
        ("images", {"width": 80}, "says 80x64"),
        ("categories", {"name": " "}, "categories.0.name: String should have at least 1"),
        ("categories", {"id": 7}, "two categories have the same id"),
    ],
)
def test_bad_annotation_is_named_before_training(root, part, change, message):
    with edited(root) as content:
        content[part][0] |= change
    with pytest.raises(DataError, match=rf"annotations\.json.*{message}"):
        prepare(root, val_fraction=0.3)


def test_category_only_in_validation_is_refused(root):
    with edited(root, to="val.json") as content:
        content["categories"][0]["name"] = "Red"
    with pytest.raises(DataError, match=r"val\.json.*did you mean red"):
        prepare(root, val_annotations="val.json")
