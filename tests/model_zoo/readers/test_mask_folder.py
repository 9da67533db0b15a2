import pytest
import torch
from PIL import Image

from tests.model_zoo.samples import mask_folders, noise, save, save_sideways
from trainrelay.errors import DataError
from trainrelay.model_zoo.mask_folder import MaskFolder, prepare


def load(root, colors=None, **args):
    data = prepare(root, 0.3, colors=colors)
    samples = data["train"] | {"files": data["train"]["files"] + data["val"]["files"]}
    return MaskFolder(root, samples, data["classes"], size=32, **args)


def labels(dataset):
    return torch.stack([mask for _, mask in dataset])


def rewrite(folder, change, pattern="*"):
    for path in folder.glob(pattern):
        with Image.open(path) as image:
            changed = change(image)
        changed.save(path)


def with_palette(mask, palette=(0, 0, 0, 200, 0, 0, 0, 200, 0)):
    mask = mask.copy()
    mask.putpalette(palette)
    return mask


def black_and_white(mask):
    return mask.point(lambda value: 255 * (value > 0))


def test_classes_come_from_the_masks_or_from_a_list(tmp_path):
    assert load(mask_folders(tmp_path)).classes == ["0", "1", "2"]
    (tmp_path / "classes.txt").write_text("\ufeffsky\r\nblue \r\nred\r\nrare\r\n\r\n")
    assert load(tmp_path).classes == ["sky", "blue", "red", "rare"]


def test_mask_stays_on_its_image_under_augmentation(tmp_path):
    torch.manual_seed(0)
    augmented = list(load(mask_folders(tmp_path), augment=True))
    for image, mask in augmented:
        assert ((image.amax(0) > 0.5) == (mask > 0)).float().mean() > 0.95
    assert not torch.equal(labels(augmented), labels(load(tmp_path)))


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA", "LA", "I;16"])
def test_mask_means_the_same_however_it_is_stored(tmp_path, mode):
    clean = labels(load(mask_folders(tmp_path)))
    rewrite(tmp_path / "masks", with_palette if mode == "P" else lambda mask: mask.convert(mode))
    assert torch.equal(labels(load(tmp_path)), clean)


@pytest.mark.parametrize("mode", ["L", "1"])
def test_white_in_black_and_white_masks_is_a_class(tmp_path, mode):
    clean = labels(load(mask_folders(tmp_path)))
    rewrite(tmp_path / "masks", lambda mask: black_and_white(mask).convert(mode))
    assert torch.equal(labels(load(tmp_path)), clean.clamp(max=1))


@pytest.mark.parametrize(
    "change",
    [
        lambda mask: with_palette(mask.point([0] + [1] * 255), [0, 0, 0, 255, 255, 255]),
        lambda mask: with_palette(mask.point([1] + [0] * 255), [255, 255, 255, 0, 0, 0]),
        lambda mask: with_palette(mask.point([0] + [1] * 255), [0, 0, 0, 128, 0, 0]),
        lambda mask: mask.convert("1"),
        lambda mask: mask.convert("RGB"),
    ],
    ids=["palette", "white-first", "red", "bits", "rgb"],
)
def test_white_is_a_class_however_the_other_masks_store_it(tmp_path, change):
    clean = labels(load(mask_folders(tmp_path)))
    rewrite(tmp_path / "masks", black_and_white)
    rewrite(tmp_path / "masks", change, "[0-4].png")
    assert torch.equal(labels(load(tmp_path)), clean.clamp(max=1))


def test_white_beside_grey_ones_is_the_users_to_settle(tmp_path):
    clean = labels(load(mask_folders(tmp_path))).clamp(max=1)
    rewrite(tmp_path / "masks", black_and_white)
    rewrite(tmp_path / "masks", lambda mask: mask.point([0] + [1] * 255), "[0-4].png")
    with pytest.raises(DataError, match=r"10\.png is black and white.*a class or unlabelled"):
        load(tmp_path)
    assert torch.equal(labels(load(tmp_path, {"black": 0, "white": 1, "#010101": 1})), clean)
    assert labels(load(tmp_path, colors=False)).unique().tolist() == [0, 1, 255]


def test_unlabelled_pixels_of_palettes_do_not_join_white_in_its_class(tmp_path):
    rewrite(mask_folders(tmp_path) / "masks", black_and_white)
    rewrite(tmp_path / "masks", lambda mask: mask.point([0] + [1] * 255), "[0-4].png")
    with Image.open(tmp_path / "masks/0.png") as mask:
        mask.paste(255, (0, 0, 2, 2))
        mask.save(tmp_path / "masks/0.png")
    palette = [0, 0, 0, *[128, 0, 0] * 254, 224, 224, 192]
    rewrite(tmp_path / "masks", lambda mask: with_palette(mask, palette), "[0-4].png")
    with pytest.raises(DataError, match="a class or unlabelled"):
        load(tmp_path)


def test_greys_that_an_optimiser_put_in_palettes_keep_their_classes(tmp_path):
    clean = labels(load(mask_folders(tmp_path)))
    rewrite(tmp_path / "masks", lambda mask: mask.convert("RGB").quantize())
    assert torch.equal(labels(load(tmp_path)), clean)


@pytest.mark.parametrize(
    "change",
    [lambda mask: mask.remap_palette([0, 2, 1]), lambda mask: mask.convert("RGB").quantize()],
    ids=["reordered", "optimised"],
)
def test_palettes_in_different_orders_are_read_by_the_colours_that_the_user_names(tmp_path, change):
    clean = labels(load(mask_folders(tmp_path)))
    rewrite(tmp_path / "masks", with_palette)
    rewrite(tmp_path / "masks", change, "[0-4].png")
    with pytest.raises(DataError, match=r"0\.png, but as .*\.png\. If colours.*'#c80000': 2"):
        load(tmp_path)
    colors = {"black": 0, "#c80000": 1, "#00C800": 2}
    assert torch.equal(labels(load(tmp_path, colors)), clean)
    rewrite(tmp_path / "masks", lambda mask: mask.convert("RGB"))
    assert torch.equal(labels(load(tmp_path, colors)), clean)
    with pytest.raises(DataError, match=r"1\.png has the colour #00c800, which is no class"):
        load(tmp_path, {"black": 0, "#c80000": 1})


def test_255_beside_other_classes_is_unlabelled(tmp_path):
    save(Image.new("L", (40, 64), 255), mask_folders(tmp_path) / "masks/0.png")
    dataset = load(tmp_path)
    assert (len(dataset.classes), labels(dataset).unique().tolist()) == (3, [0, 1, 2, 255])


def test_sideways_photo_meets_its_upright_mask(tmp_path):
    clean = [image.tolist() for image, _ in load(mask_folders(tmp_path))]
    with Image.open(tmp_path / "images/0.png") as image:
        save_sideways(image, tmp_path / "images/0.PNG")
    (tmp_path / "images/0.png").unlink()
    assert [image.tolist() for image, _ in load(tmp_path)] == clean


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}"])
def test_ready_made_split_is_kept(tmp_path, layout):
    for split, count in (("train", 3), ("val", 1)):
        folders = [layout.format(split=split, kind=kind) for kind in ("images", "masks")]
        mask_folders(tmp_path, count, *folders)
    data = prepare(tmp_path)
    assert len(data["train"]["files"]) == 3
    assert data["val"]["files"] == [[f"{folder}/0.png" for folder in folders]]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("images/new.png", noise(0), r"new.png has no mask"),
        ("images/0.jpg", noise(0), "have the same name"),
        ("masks/0.png", noise(0), "0.png is in colour"),
        ("masks/0.png", Image.new("L", (5, 5)), "0.png is 5x5, but .* is 40x64"),
        ("masks/0.png", Image.new("L", (5, 5), 128), "0.png has the value 128, but no mask has 3"),
        ("masks/0.png", Image.new("I;16", (5, 5), 257), "0.png has values that are not class"),
        ("classes.txt", "sky\nblue", "has the value 2, but .*classes.txt names only"),
    ],
)
def test_bad_mask_is_named(tmp_path, file, content, message):
    path = mask_folders(tmp_path) / file
    path.write_text(content) if isinstance(content, str) else content.save(path)
    with pytest.raises(DataError, match=message):
        prepare(tmp_path, 0.3)


def test_mask_that_lies_on_its_side_is_named(tmp_path):
    Image.new("L", (64, 40)).save(mask_folders(tmp_path) / "masks/0.png")
    with pytest.raises(DataError, match=r"0\.png is 64x40, but .* is 40x64"):
        prepare(tmp_path, 0.3)


def test_jpeg_mask_is_refused(tmp_path):
    Image.new("L", (40, 64)).save(mask_folders(tmp_path) / "masks/0.png", "JPEG")
    with pytest.raises(DataError, match=r"0\.png is a JPEG"):
        prepare(tmp_path, 0.3)
