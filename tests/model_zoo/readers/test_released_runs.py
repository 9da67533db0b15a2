"""A run that release 0.1.0 began keeps its samples, though `prepare` would now choose others.

released_runs.json holds what that release's `prepare` gave for the data here, and what its data
sets made of that. It is never written again.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from tests.model_zoo import samples
from trainrelay.model_zoo import coco, image_folder, mask_folder, text_table


def joined_table(root):
    rows = samples.reviews(root / "a.csv", 20).read_text()
    shouted = "".join(row.replace("film", "FILM") for row in rows.splitlines(True)[1:])
    (root / "a.csv").write_text(f"\ufeff{rows}\ufeff{rows}{shouted}fine,goo", encoding="utf-8")
    return text_table.prepare, text_table.TextTable, root / "a.csv"


def stray_quotes(root):
    rows = samples.reviews(root / "a.tsv", 20).read_text().replace(",", "\t")
    (root / "a.tsv").write_text(f'{rows}"never\tbad\nlovely\tgood\nof 15"\tgood\n')
    return text_table.prepare, text_table.TextTable, root / "a.tsv"


def copied_images(root):
    for path in [*samples.class_folders(root, range(4)).glob("*/*.png")]:
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    return image_folder.prepare, image_folder.ImageFolder, root


def white_masks(root):
    for path in samples.mask_folders(root, 6).glob("masks/*.png"):
        with samples.Image.open(path) as mask:
            mask.point([0, 1] + [255] * 254).save(path)
    return mask_folder.prepare, mask_folder.MaskFolder, root


def turned_boxes(root):
    path = samples.coco_folder(root, 6) / "annotations.json"
    samples.save_sideways(samples.scene(0)[0], root / "images/0.png")
    content = json.loads(path.read_text())
    content["images"][0] |= {"width": 64, "height": 40}
    content["categories"].append({"id": 0, "name": "all"})
    content["categories"][0]["supercategory"] = "all"
    for annotation in content["annotations"]:
        annotation["attributes"] = {"rotation": 90}
    path.write_text(json.dumps(content))
    return coco.prepare, coco.Coco, root


def seen(dataset):
    """Without the pixels, which depend on Pillow's version."""
    shapes = [getattr(inputs, "shape", inputs) for inputs, _ in dataset]
    targets = [each if isinstance(each, dict) else {"": each} for _, each in dataset]
    values = [
        [each if isinstance(each, int) else each.tolist() for each in target.values()]
        for target in targets
    ]
    content = json.dumps([shapes, values]).encode()
    return [len(dataset), dataset.fingerprint(), hashlib.sha256(content).hexdigest()]


@pytest.mark.parametrize(
    "write", [joined_table, stray_quotes, copied_images, white_masks, turned_boxes]
)
def test_run_goes_on_with_the_samples_that_it_began_with(tmp_path, write):
    released = json.loads(Path(__file__).with_name("released_runs.json").read_text())
    data, expected = released[write.__name__]
    _, dataset, root = write(tmp_path)
    size = {} if dataset is text_table.TextTable else {"size": 64}
    found = [
        seen(dataset(root, data[split], data["classes"], **size)) for split in ("train", "val")
    ]
    assert found == expected
