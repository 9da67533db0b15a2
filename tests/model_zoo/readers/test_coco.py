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


def load(root, told=None, **args):
    data = json.loads(json.dumps(prepare(root, val_annotations="annotations.json", **told or {})))
    return Coco(root, data["train"], data["classes"], **{"size": 64} | args)


def boxes_only(content, convert=lambda *bbox: bbox):
    for annotation in content["annotations"]:
        annotation |= {"segmentation": [], "bbox": convert(*annotation["bbox"])}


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


def sideways_with_its_stored_size(root, number):
    image = scene(number)[0]
    save_sideways(image, root / f"images/{number}.png")
    with edited(root) as content:
        content["images"][number] |= {"width": image.height, "height": image.width}


def test_sideways_photo_with_its_upright_size_is_turned(root):
    clean = plain(load(root)[0])
    save_sideways(scene(0)[0], root / "images/0.png")
    assert plain(load(root)[0]) == clean


def test_sideways_photo_whose_boxes_fit_both_ways_is_the_users_to_settle(root):
    clean = plain(load(root)[0])
    sideways_with_its_stored_size(root, 0)
    with pytest.raises(DataError, match=r"gives 0\.png its stored size, 64x40.*which way up"):
        load(root)
    assert plain(load(root, {"orientation": "upright"})[0]) == clean
    stored = load(root, {"orientation": "stored"})[0][0]
    assert torch.equal(stored, torch.tensor(clean[0]).rot90(1, (1, 2)))


@pytest.mark.parametrize(
    ("bbox", "shape"), [([2, 50, 6, 10], (3, 64, 40)), ([50, 2, 10, 6], (3, 40, 64))]
)
def test_box_that_fits_only_one_way_tells_how_all_photos_were_labelled(root, bbox, shape):
    sideways_with_its_stored_size(root, 0)
    sideways_with_its_stored_size(root, 3)
    with edited(root) as content:
        boxes_only(content)
        content["annotations"][0]["bbox"] = bbox
    samples = dict(zip(sorted(map(str, range(12))), load(root), strict=True))
    assert samples["0"][0].shape == samples["3"][0].shape == shape
    assert samples["0"][1]["boxes"].tolist() == [[*bbox[:2], bbox[0] + bbox[2], bbox[1] + bbox[3]]]


@pytest.mark.parametrize(
    ("attributes", "box"),
    [
        ({"rotation": 90.0}, [18, 10, 22, 30]),
        ({"rotation": "-90"}, [18, 10, 22, 30]),
        ({"rotation": 45}, [11.515, 11.515, 28.485, 28.485]),
        ({"rotation": 0, "occluded": False}, [10, 18, 30, 22]),
        ({"rotation": "left"}, [10, 18, 30, 22]),
        ([3, 5], [10, 18, 30, 22]),
    ],
)
def test_rotated_box_becomes_the_upright_box_around_it(root, attributes, box):
    with edited(root) as content:
        boxes_only(content)
        content["annotations"][0] |= {"bbox": [10, 18, 20, 4], "attributes": attributes}
    assert load(root)[0][1]["boxes"][0].tolist() == pytest.approx(box, abs=1e-3)


@pytest.mark.parametrize(
    ("bbox", "polygon"),
    [
        ([10, 18, 20, 4], [10, 18, 30, 18, 30, 22, 10, 22]),
        ([10, 18, 20, 4], [18, 10, 22, 10, 22, 30, 18, 30]),
        ([18, 10, 4, 20], [18, 10, 22, 10, 22, 20, 22, 30, 18, 30, 19, 20]),
    ],
    ids=["neither-turned", "polygon-turned", "both-turned"],
)
def test_rotated_box_stays_around_its_mask(root, bbox, polygon):
    with edited(root) as content:
        turned = {"bbox": bbox, "segmentation": [polygon], "attributes": {"rotation": 90}}
        content["annotations"][0] |= turned
    _, target = load(root)[0]
    assert target["boxes"][0].tolist() == pytest.approx([18, 10, 22, 30])
    assert masks_to_boxes(target["masks"]).tolist() == [[18, 10, 21, 29]]


def test_file_of_nothing_but_crowds_is_refused_unless_they_are_objects(root):
    clean = plain(load(root)[0])
    with edited(root) as content:
        for annotation in content["annotations"]:
            annotation["iscrowd"] = 1
    with pytest.raises(DataError, match="says `iscrowd` of every annotation"):
        load(root)
    with pytest.raises(DataError, match="images to train on have no object"):
        load(root, {"crowds": True})
    assert plain(load(root, {"crowds": False})[0]) == clean


def test_class_of_nothing_but_painted_crowds_is_refused_but_a_real_crowd_is_kept(root):
    def paint(numbers):
        with edited(root) as content:
            for number in numbers:
                width, height = scene(number)[0].size
                mask = {"size": [height, width], "counts": [0, height * width]}
                content["annotations"][number] |= {"iscrowd": 1, "segmentation": mask}

    paint([0])
    assert load(root)[0][1]["iscrowd"].tolist() == [1]
    paint(range(0, 12, 2))
    with pytest.raises(DataError, match="says `iscrowd` of every 'blue'"):
        load(root)


def test_validation_images_with_nothing_to_find_are_refused(root):
    with edited(root, to="val.json") as content:
        for annotation in content["annotations"]:
            annotation["bbox"][2] = 0
    with pytest.raises(DataError, match=r"val\.json: the 12 images to validate on have no object"):
        prepare(root, val_annotations="val.json")


def test_category_that_labels_nothing_is_a_class_unless_it_is_a_parent_or_a_spelling(root):
    with edited(root) as content:
        content["categories"][0]["supercategory"] = "things"
        content["categories"][1]["supercategory"] = "red"
        content["categories"] += [
            {"id": 0, "name": "things", "supercategory": "none"},
            {"id": 1, "name": "Blue", "supercategory": None},
            {"id": 2, "name": "green", "supercategory": "green"},
        ]
    assert load(root).classes == ["__background__", "blue", "green", "red"]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x, y, w, h: (x + 4, y, x + 4 + w, y + h), "all would fit as two corners"),
        (lambda x, y, w, h: (x / 64, y / 64, w / 64, h / 64), "seem to run from 0 to 1"),
        (lambda x, y, w, h: (x * 10, y * 10, w * 10, h * 10), "lies mostly outside the image"),
        (lambda x, y, w, h: (x - 40, y, w, h), "lies mostly outside the image"),
    ],
    ids=["corners", "fractions", "larger-image", "left-of-it"],
)
def test_boxes_in_another_form_are_refused(root, convert, message):
    with edited(root) as content:
        boxes_only(content, convert)
    with pytest.raises(DataError, match=rf"the bbox \[.*\] of \d+\.png .*{message}"):
        load(root)
    assert len(load(root, {"check_boxes": False})) == 12


def test_box_that_reaches_a_little_outside_is_cut_to_the_image(root):
    with edited(root) as content:
        boxes_only(content)
        content["annotations"][0]["bbox"] = [-3, 50, 20, 18]
    assert load(root)[0][1]["boxes"].tolist() == [[0, 50, 17, 64]]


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
        ("annotations", {"segmentation": {"size": [64, 40], "counts": "]6?i0"}}, "another size"),
        ("annotations", {"segmentation": {"size": [64, 40], "counts": "P`2o"}}, "another size"),
        ("annotations", {"bbox": [4, 4, 28, 20]}, "is the two corners of its polygon"),
        ("annotations", {"bbox": [16, 12, 24, 16]}, "begins at the centre of its polygon"),
        ("annotations", {"bbox": [0.1, 0.1, 0.6, 0.3]}, "seems to run from 0 to 1"),
        ("annotations", {"bbox": [1e308, 4, 1e308, 16]}, "lies mostly outside"),
        ("annotations", {"segmentation": [[0.1, 0.1, 0.7, 0.1, 0.7, 0.3]]}, "polygon within one"),
        ("annotations", {"segmentation": [[4, 4, 28, 4, 900, 20]]}, "reaches far outside"),
        ("categories", {"name": "Blue"}, "the categories 'Blue' and 'blue'"),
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


def test_both_splits_share_one_parse_and_neither_changes_it(root, monkeypatch):
    with edited(root) as content:
        boxes_only(content, lambda *_: (10, 18, 20, 4))
        for annotation in content["annotations"]:
            annotation["attributes"] = {"rotation": 90}
    data = prepare(root, val_annotations="annotations.json")
    monkeypatch.setattr("trainrelay.model_zoo._readers.coco_file.read_text", None)
    for split in ("train", "val"):
        _, target = Coco(root, data[split], data["classes"], 64)[0]
        assert target["boxes"].tolist() == [[18, 10, 22, 30]]


def test_angle_of_an_unknown_tool_is_refused(root):
    with edited(root) as content:
        boxes_only(content)
        content["annotations"][0]["angle"] = 0.5
    with pytest.raises(DataError, match=r"of 0\.png has a `rotation` or `angle`"):
        load(root)


def test_half_copied_image_is_refused_before_training(root):
    path = root / "images/5.png"
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(DataError, match=r"5\.png: image file is truncated"):
        prepare(root, val_fraction=0.3)


def test_category_only_in_validation_is_refused(root):
    with edited(root, to="val.json") as content:
        content["categories"][0]["name"] = "Red"
    with pytest.raises(DataError, match=r"val\.json.*did you mean red"):
        prepare(root, val_annotations="val.json")


def test_area_shows_corners_where_many_boxes_have_it_and_not_where_one_does(root):
    with edited(root) as content:
        boxes_only(content, lambda *_: (5, 5, 15, 15))
        content["annotations"][0]["area"] = 100
    assert len(load(root)) == 12
    with edited(root) as content:
        for annotation in content["annotations"]:
            annotation["area"] = 100
    with pytest.raises(DataError, match="the `area` that it would have as two corners"):
        load(root)
