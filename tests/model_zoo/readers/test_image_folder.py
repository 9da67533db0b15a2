import json
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from tests.model_zoo.samples import class_folders, noise, photo, save, save_sideways
from trainrelay.errors import DataError
from trainrelay.model_zoo.image_folder import ImageFolder, prepare


def names(samples):
    return {file for file, _ in samples}


def pixels(path, **args):
    return ImageFolder(path.parent, [[path.name, 0]], ["a"], size=16, **args)[0][0]


def test_new_images_never_move_old_ones(tmp_path):
    before = prepare(class_folders(tmp_path, range(30)), 0.3)
    after = prepare(class_folders(tmp_path, range(30, 60)), 0.3)
    assert names(before["train"]) < names(after["train"])
    assert names(before["val"]) < names(after["val"])
    assert not names(after["train"]) & names(after["val"])
    assert len(after["val"]) == pytest.approx(36, abs=12)


def test_pinned_files_survive_a_move_and_a_new_class(tmp_path):
    data = json.loads(json.dumps(prepare(class_folders(tmp_path / "here"), 0.3)))
    before = ImageFolder(tmp_path / "here", data["train"], data["classes"], 8)
    labels = [label for _, label in before]
    moved = class_folders((tmp_path / "here").rename(tmp_path / "there"), classes=["amber"])
    after = ImageFolder(moved, data["train"], data["classes"], 8)
    assert [label for _, label in after] == labels
    assert after.fingerprint() == before.fingerprint()
    assert after.fingerprint() != ImageFolder(moved, data["val"], data["classes"]).fingerprint()


def test_class_missing_from_validation_shifts_no_index(tmp_path):
    class_folders(tmp_path / "train", range(2))
    class_folders(tmp_path / "Valid", [5], ["red"])
    class_folders(tmp_path / "test", [6])
    data = prepare(tmp_path)
    assert (data["classes"], len(data["train"])) == (["blue", "red"], 4)
    assert data["val"] == [["Valid/red/red5.png", 1]]


def test_class_only_in_validation_is_refused(tmp_path):
    class_folders(tmp_path / "train", [0])
    class_folders(tmp_path / "val", [1], ["Red"])
    with pytest.raises(DataError, match=r"val/Red is a class that.*did you mean red"):
        prepare(tmp_path)


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "test", "unlabelled"),
        ("train", "train.old", "val"),
        ("Training_Set", "test_set"),
    ],
)
def test_splits_are_not_taken_for_classes_or_for_each_other(tmp_path, folders):
    for folder in folders:
        class_folders(tmp_path / folder)
    data = prepare(tmp_path, 0.3)
    assert data["classes"] == ["blue", "red"]
    assert {file.split("/")[0] for file, _ in data["train"]} == {folders[0]}


def test_train_can_be_a_class(tmp_path):
    assert prepare(class_folders(tmp_path, classes=["bus", "train"]), 0.3)["num_classes"] == 2


def test_accents_written_two_ways_are_one_class(tmp_path):
    class_folders(tmp_path / "train", [0], ["café", "thé"])
    class_folders(tmp_path / "val", [1], [unicodedata.normalize("NFD", "thé")])
    assert [label for _, label in prepare(tmp_path)["val"]] == [1]


def test_clutter_and_upper_case_extensions_change_nothing(tmp_path):
    clean = prepare(class_folders(tmp_path), 0.3)
    for path in list(tmp_path.glob("red/*")):
        path.rename(path.with_suffix(".PNG"))
    for name in (".DS_Store", "red/._red0.png", "red/Thumbs.db", "__MACOSX/red/a.png", "notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("junk")
    shutil.copytree(tmp_path / "blue", tmp_path / ".ipynb_checkpoints")
    (tmp_path / "New folder").mkdir()
    assert json.dumps(prepare(tmp_path, 0.3)).replace(".PNG", ".png") == json.dumps(clean)


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "CMYK", "I;16", "sideways"])
def test_image_means_the_same_however_it_is_stored(tmp_path, mode):
    grey = noise(0).convert("L")
    if mode == "sideways":
        path = save_sideways(grey, tmp_path / "other.png")
    elif mode == "I;16":
        path = save(Image.fromarray(np.asarray(grey) * np.uint16(257)), tmp_path / "other.png")
    else:
        path = save(grey.convert(mode), tmp_path / "other.tiff")
    assert torch.equal(pixels(path), pixels(save(grey.convert("RGB"), tmp_path / "clean.png")))


def test_transparent_pixels_are_white(tmp_path):
    assert pixels(save(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), tmp_path / "a.png")).min() == 1


def test_preprocessing_is_the_centre_from_0_to_1(tmp_path):
    centre = torch.tensor(np.array(noise(0))[:, 4:20]).permute(2, 0, 1)
    assert torch.equal(pixels(save(noise(0), tmp_path / "a.png")), centre / 255)


def test_augmentation_follows_the_global_seed(tmp_path):
    path, found = save(noise(0), tmp_path / "a.png"), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        found.append(pixels(path, augment=True).tolist())
    assert found[0] == found[1] != found[2]
    assert pixels(path, augment=lambda image: image.point(lambda _: 0)).max() == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "red/empty.jpg").touch(), "empty.jpg is damaged"),
        (lambda root: (root / "red/phone.HEIC").write_text("ftypheic"), "phone.HEIC is damaged"),
        (lambda root: save(noise(0), root / "loose.png"), "loose.png has no class"),
        (lambda root: shutil.rmtree(root / "red"), "only the class 'blue'"),
        (lambda root: shutil.rmtree(root), "cannot list the folder"),
        (lambda root: (root / "red/up").symlink_to(root), "up links back"),
        (lambda root: class_folders(root, [1], ["Red"]), "the classes 'Red' and 'red'"),
        (lambda root: None, "none of its 2 samples for validation"),
    ],
)
def test_bad_folder_is_refused_before_training(tmp_path, spoil, message):
    spoil(class_folders(tmp_path / "data", [0]))
    with pytest.raises(DataError, match=message):
        prepare(tmp_path / "data", 0.001)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jpg", {}),
        ("a.jpg", {"progressive": True}),
        ("a.png", {}),
        ("a.tif", {"compression": "tiff_lzw"}),
    ],
)
def test_half_copied_image_is_refused_before_training(tmp_path, name, options, zeros):
    path = save(photo(0, (640, 480)), class_folders(tmp_path) / "red" / name, **options)
    whole = path.read_bytes()
    path.write_bytes(whole + bytes(99))
    assert f"red/{name}" in str(prepare(tmp_path, 0.3))
    path.write_bytes(whole[: len(whole) * 3 // 4].ljust(len(whole) * zeros, b"\0"))
    with pytest.raises(DataError, match=name):
        prepare(tmp_path, 0.3)


def test_image_cut_short_or_removed_is_named(tmp_path):
    path = save(noise(0), tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(DataError, match=r"a\.png.*truncated"):
        pixels(path)
    with pytest.raises(DataError, match=r"b\.png is missing"):
        pixels(tmp_path / "b.png")
