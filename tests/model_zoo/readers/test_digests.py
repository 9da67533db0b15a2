"""What `prepare` says of its files' content."""

import shutil

import pytest
from PIL import Image

from tests.model_zoo import samples
from trainrelay.model_zoo import coco, image_folder, mask_folder, text_table


def change_pixel(path):
    image = Image.open(path)
    image.putpixel((0, 0), 1 if image.mode == "L" else (1, 2, 3))
    image.save(path)


def change_text(path):
    path.write_text(path.read_text().replace("film 4", "film 5").replace("[4, 4, 24", "[5, 4, 23"))


def table(root):
    root.mkdir()
    return samples.reviews(root / "train.csv").parent


@pytest.mark.parametrize(
    ("module", "write", "change", "file"),
    [
        (image_folder, samples.class_folders, change_pixel, "red/red3.png"),
        (mask_folder, samples.mask_folders, change_pixel, "images/3.png"),
        (mask_folder, samples.mask_folders, change_pixel, "masks/3.png"),
        (coco, samples.coco_folder, change_pixel, "images/3.png"),
        (coco, samples.coco_folder, change_text, "annotations.json"),
        (text_table, table, change_text, "train.csv"),
    ],
)
def test_digest_follows_the_content_and_not_the_place(tmp_path, module, write, change, file):
    before = module.prepare(write(tmp_path / "one"), val_fraction=0.3)
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two", copy_function=shutil.copy)
    assert module.prepare(copy, val_fraction=0.3) == before
    change(copy / file)
    assert module.prepare(copy, val_fraction=0.3)["digest"] != before["digest"]
