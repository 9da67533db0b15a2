"""No picture both trains and validates, and pictures that only look alike are split as ever."""

import json
import os
import shutil

import pytest
from PIL import Image, ImageDraw

from tests.model_zoo.samples import coco_folder, mask_folders, noise, photo, save, save_sideways
from trainrelay.model_zoo import coco, image_folder, mask_folder
from trainrelay.model_zoo._readers.splits import held_out

NUMBERS = range(24)


def sides(root):
    """Whether each file validates, by its name."""
    data = image_folder.prepare(root, 0.5)
    return {
        file.split("/")[1].rpartition(".")[0]: split == "val"
        for split in ("train", "val")
        for file, _ in data[split]
    }


def folder(root, draw=photo, name="x{}.jpg"):
    return [save(draw(n), root / "ab"[n % 2] / name.format(n)) for n in NUMBERS]


def template(number):
    image = photo(0)
    ImageDraw.Draw(image).text((70, 50), str(number), "black", font_size=14)
    return image


def square_on(grey):
    image = Image.new("RGB", (64, 64), (grey,) * 3)
    image.paste("white", (10, 10, 40, 40))
    return image


def flat(number):
    return Image.new("RGB", (32, 32), (number * 6, number * 37 % 256, 90))


def digits(number):
    image = Image.new("L", (28, 28))
    ImageDraw.Draw(image).text((4, 6), str(number), 255, font_size=14)
    return image


@pytest.mark.parametrize(
    "copy",
    [
        lambda path: shutil.copy2(path, path.with_stem(f"{path.stem} (1)")),
        lambda path: shutil.copy2(path, path.with_stem(f"Copy of {path.stem}")),
        lambda path: shutil.copy(path, path.parent.with_name("a") / f"IMG_{path.name}"),
        lambda path: save(Image.open(path), path.with_name(f"as-{path.stem}.png")),
        lambda path: save(Image.open(path), path.with_stem(f"again-{path.stem}"), quality=50),
        lambda path: save(Image.open(path).reduce(2), path.with_stem(f"small-{path.stem}")),
        lambda path: save_sideways(Image.open(path), path.with_stem(f"turned-{path.stem}")),
    ],
    ids=["numbered", "prefixed", "renamed", "converted", "saved-again", "scaled", "sideways"],
)
def test_copy_goes_where_its_original_was(tmp_path, copy):
    paths = folder(tmp_path)
    before = sides(tmp_path)
    for path in paths:
        os.utime(path, (0, 0))
        copy(path)
    after = sides(tmp_path)
    assert len(after) == 2 * len(before)
    assert after == {name: before["x" + name.split("x")[1].split()[0]] for name in after}


def test_original_is_known_by_its_name_when_times_are_lost(tmp_path):
    folder(tmp_path, name="x{} - Kopie.jpg")
    folder(tmp_path)
    found = sides(tmp_path)
    assert found == {name: held_out(name.split()[0], 0.5) for name in found}


def test_augmented_versions_of_a_photo_stay_together(tmp_path):
    folder(tmp_path, name=f"x{{}}_jpg.rf.{'a' * 32}.jpg")
    folder(tmp_path, lambda n: photo(n).rotate(15), f"x{{}}_jpg.rf.{'b' * 32}.jpg")
    assert len({(name.split("_")[0], side) for name, side in sides(tmp_path).items()}) == 24


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (photo, "holiday ({}).jpg"),
        (template, "x{}.jpg"),
        (template, "x{}.png"),
        (lambda _: Image.new("RGB", (8, 8)), "x{}.png"),
        (lambda n: square_on(2 * n), "x{}.jpg"),
        (lambda n: square_on(n % 12 * 16 + n // 12 * 5), "x{}.jpg"),
    ],
    ids=["renamed-together", "one-camera", "one-template", "empty-tiles", "series", "shades"],
)
def test_pictures_that_are_no_copies_are_split_by_their_names(tmp_path, draw, name):
    folder(tmp_path, draw, name)
    found = sides(tmp_path)
    assert found == {name: held_out(name, 0.5) for name in found}


def test_copy_of_an_empty_tile_is_known_by_its_name(tmp_path):
    for name in ("x{}.png", "x{} (1).png"):
        folder(tmp_path, lambda _: Image.new("RGB", (8, 8)), name)
    found = sides(tmp_path)
    assert found == {name: held_out(name.split()[0], 0.5) for name in found}


def test_few_pictures_that_look_as_their_class_does_are_no_copies(tmp_path):
    for n in range(12):
        image = Image.blend(square_on(n % 2 * 99), noise(n, (64, 64)), 0.08)
        save(image, tmp_path / "ab"[n % 2] / f"x{n}.jpg", quality=95)
    found = sides(tmp_path)
    assert found == {name: held_out(name, 0.5) for name in found}


@pytest.mark.parametrize(
    ("draw", "copy"),
    [
        (flat, lambda path: shutil.copy(path, path.with_stem(f"IMG_{path.stem}"))),
        (flat, lambda path: save(Image.open(path), path.with_stem(f"{path.stem} (1)"), quality=40)),
        (digits, lambda path: save(Image.open(path), path.with_stem(f"{path.stem} (1)"))),
    ],
    ids=["flat-renamed", "flat-saved-again", "digits-saved-again"],
)
def test_copy_of_a_plain_picture_is_found(tmp_path, draw, copy):
    for path in folder(tmp_path, draw):
        copy(path)
    found = sides(tmp_path)
    assert len({(name.split("x")[1].split()[0], side) for name, side in found.items()}) == 24


def test_copies_stay_together_beside_masks(tmp_path):
    for path in [*mask_folders(tmp_path).glob("*/*.png")]:
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    val = {image for image, _ in mask_folder.prepare(tmp_path, 0.5)["val"]["files"]}
    ends = ("", " copy")
    assert val == {f"images/{n}{e}.png" for n in range(12) for e in ends if held_out(str(n), 0.5)}


def test_copies_stay_together_in_coco(tmp_path):
    path = coco_folder(tmp_path) / "annotations.json"
    content = json.loads(path.read_text())
    for n, image in enumerate(content["images"][:]):
        shutil.copy(tmp_path / f"images/{n}.png", tmp_path / f"images/{n}_2.png")
        content["images"].append(image | {"id": 100 + n, "file_name": f"{n}_2.png"})
    path.write_text(json.dumps(content))
    val = set(coco.prepare(tmp_path, val_fraction=0.5)["val"]["files"])
    assert val == {f"{n}{e}.png" for n in range(12) for e in ("", "_2") if held_out(str(n), 0.5)}


def test_ready_made_split_is_kept_and_its_copies_are_counted(tmp_path, caplog):
    folder(tmp_path / "train")
    folder(tmp_path / "val", lambda n: photo(n + 21))
    assert len(image_folder.prepare(tmp_path)["val"]) == 24
    assert "3 validation samples are also in training" in caplog.text
