"""The ready processors, beside the data sets whose tensors they must give."""

import ast
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from tests.model_zoo import samples
from trainrelay.model_zoo import coco, image_folder, mask_folder, text_table
from trainrelay.model_zoo.detection import Detection
from trainrelay.model_zoo.hub_models import Tokenize, save_tokenizer
from trainrelay.model_zoo.objectives import Segmentation
from trainrelay.model_zoo.processors import images, text
from trainrelay.model_zoo.processors.images import Detector, ImageClassifier, ImageSegmenter

CLASSES = ["__background__", "blue", "red"]


def encoded(image, format="PNG", **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def sideways(image, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image.transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def pixels_of(prediction, mask):
    size = prediction["height"], prediction["width"]
    return np.repeat(mask["values"], mask["counts"]).reshape(size)


@pytest.mark.parametrize(("module", "library"), [(images, "PIL"), (text, "tokenizers")])
def test_file_imports_only_numpy_and_its_requirement(module, library):
    nodes = list(ast.walk(ast.parse(Path(module.__file__).read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    found = {name.partition(".")[0] for name in names}
    assert found - sys.stdlib_module_names == {"numpy", library}


PHOTO = samples.photo(0, (50, 30))
GREY = np.asarray(PHOTO.convert("L"))
KINDS = {
    "turned JPEG": (sideways(PHOTO, "JPEG"), PHOTO),
    "turned TIFF": (sideways(PHOTO, "TIFF"), PHOTO),
    "palette": (encoded(PHOTO.quantize(256)), PHOTO),
    "CMYK": (encoded(PHOTO.convert("CMYK"), "JPEG"), PHOTO),
    "16 bits": (encoded(Image.fromarray(GREY.astype(np.uint16) * 257)), Image.fromarray(GREY)),
    "transparent": (encoded(Image.new("RGBA", (50, 30))), Image.new("RGB", (50, 30), "white")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_image_is_read_as_a_viewer_shows_it_and_exactly_as_in_training(tmp_path, kind):
    content, shown = KINDS[kind]
    (tmp_path / "image").write_bytes(content)
    dataset = image_folder.ImageFolder(tmp_path, [("image", 0)], CLASSES, size=20)
    processor = ImageClassifier(dataset.classes, dataset.size)
    found, plain = processor.preprocess([dataset.raw(0), {"image": encoded(shown)}])
    assert np.array_equal(found, dataset[0][0])
    assert np.abs(found - plain).mean() < 0.05


JPEG = encoded(samples.noise(0, (64, 64)), "JPEG")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"<html>Not found</html>", "not an image"),
        (JPEG[:-300], "truncated"),
        (JPEG[:-300] + bytes(300), "ends in zeros"),
        (encoded(Image.new("F", (4, 4)), "TIFF"), "32-bit"),
        (encoded(PHOTO, "EPS"), "PostScript"),
        (b"P4 12000 12000 ", "limit of 125,000,000 pixels"),
        (b"P4 90000 90000 ", "limit of 125,000,000 pixels"),
    ],
    ids=["text", "cut", "zeros", "floats", "program", "large", "huge"],
)
def test_bad_bytes_give_an_error_that_names_the_field(content, problem):
    with pytest.raises(ValueError, match=f"^the field image cannot be read: .*{problem}"):
        ImageClassifier(CLASSES, 8).preprocess([{"image": content}])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Its folder, with the files of a version whose texts are cut at 8 tokens."""
    folder = samples.tiny_distilbert(tmp_path_factory.mktemp("distilbert"))
    save_tokenizer(folder / "saved", str(folder), max_length=8)
    return folder


def test_classifiers_give_the_best_few_classes_by_name(tokenizer):
    logits = {"any name": np.log([[0.2, 0.5, 0.3], [0.4, 0.4, 0.2]]).astype(np.float32) + 500}
    for processor in (
        ImageClassifier(CLASSES, 8, top=2),
        text.TextClassifier(CLASSES, top=2, tokenizer=tokenizer / "saved/tokenizer.json"),
    ):
        first, tied = processor.postprocess(logits, [{}, {}])
        blue = {"label": "blue", "score": pytest.approx(0.5, abs=1e-4)}
        assert first == blue | {"top": [blue, {"label": "red", "score": pytest.approx(0.3, 1e-3)}]}
        assert tied["label"] == CLASSES[0]


def test_text_gives_the_tokens_of_training(tokenizer, tmp_path):
    path = samples.reviews(tmp_path / "a.csv")
    path.write_text(path.read_text() + "".join(f"{'very ' * n}dull,bad\n" for n in range(20)))
    data = text_table.prepare(path, val_fraction=0.5)
    dataset = text_table.TextTable(path, data["val"], data["classes"])
    processor = text.TextClassifier(dataset.classes, tokenizer=tokenizer / "saved/tokenizer.json")
    found = processor.preprocess([dataset.raw(index) for index in range(len(dataset))])
    expected = Tokenize(str(tokenizer), max_length=8)(list(dataset))
    assert found["input_ids"].shape == (len(dataset), 8)
    assert all(np.array_equal(found[name], expected[name]) for name in found)
    with pytest.raises(ValueError, match="the field text holds half a character"):
        processor.preprocess([{"text": "fine \ud83d"}])


def test_mask_comes_at_the_size_at_which_the_image_is_shown(tmp_path):
    data = mask_folder.prepare(samples.mask_folders(tmp_path), val_fraction=0.5)
    dataset = mask_folder.MaskFolder(tmp_path, data["val"], CLASSES, size=96)
    processor, (image, labels) = ImageSegmenter(dataset.classes, dataset.size), dataset[0]
    assert np.array_equal(processor.preprocess([dataset.raw(0)])[0], image)
    drawn = Image.open(tmp_path / data["val"]["files"][0][1])
    logits = functional.one_hot(labels, 3).permute(2, 0, 1)[None].float().numpy()
    row = {"image": sideways(Image.new("RGB", drawn.size), "PNG")}
    (found,) = processor.postprocess({"logits": logits}, [row])
    assert found["classes"] == CLASSES
    assert np.array_equal(pixels_of(found, found["mask"]), drawn)
    assert len(json.dumps(found)) < 400


def test_mask_is_the_best_class_of_the_stretched_logits():
    logits = torch.randn(1, 5, 6, 6, generator=torch.Generator().manual_seed(0))
    row = {"image": encoded(Image.new("L", (41, 23)))}
    (found,) = ImageSegmenter(list("abcde"), 6).postprocess({"logits": logits.numpy()}, [row])
    expected = functional.interpolate(logits, (23, 41), mode="bilinear")[0].argmax(0)
    assert np.array_equal(pixels_of(found, found["mask"]), expected)


def detected(target, masks):
    scores = np.full(len(target["boxes"]), 0.75, np.float32)
    found = {key: target[key].numpy() for key in ("boxes", "labels")}
    return found | {"scores": scores, "masks": np.asarray(masks, np.float32)}


@pytest.mark.parametrize("number", [0, 1], ids=["tall", "wide"])
def test_boxes_and_masks_come_in_the_images_own_pixels(tmp_path, number):
    data = coco.prepare(samples.coco_folder(tmp_path), val_fraction=0.5)
    only = data["val"] | {"files": [f"{number}.png"]}
    dataset = coco.Coco(tmp_path, only, data["classes"], size=192)
    processor, (image, target) = Detector(dataset.classes, dataset.size), dataset[0]
    assert np.array_equal(processor.preprocess([dataset.raw(0)]), image)
    scene, name, (x, y, width, height) = samples.scene(number)
    expected = np.zeros(scene.size[::-1])
    expected[y : y + height, x : x + width] = 1
    for masks in (np.ones((1, 1, 28, 28)), target["masks"][:, None]):
        (found,) = processor.postprocess(detected(target, masks), [dataset.raw(0)])
        (one,) = found["detections"]
        assert (one["label"], one["score"]) == (name, 0.75)
        assert one["box"] == [x, y, x + width, y + height]
        assert np.array_equal(pixels_of(found, one["mask"]), expected)


def test_detections_may_be_none_have_no_mask_or_have_no_area():
    row, processor = {"image": encoded(PHOTO)}, Detector(CLASSES, 50)
    target = {"boxes": torch.tensor([[50.0, -1, 50, 31]]), "labels": torch.tensor([1])}
    outputs = detected(target, np.ones((1, 1, 28, 28)))
    (found,) = processor.postprocess(outputs, [row])
    assert found["detections"][0]["box"] == [50, 0, 50, 30]
    assert found["detections"][0]["mask"] == {"values": [0], "counts": [1500]}
    (found,) = processor.postprocess({key: each[:0] for key, each in outputs.items()}, [row])
    assert found == {"width": 50, "height": 30, "detections": []}
    del outputs["masks"]
    (found,) = processor.postprocess(outputs, [row])
    assert found["detections"][0].keys() == {"label", "score", "box"}


def test_photo_that_was_labelled_on_its_side_is_sent_on_its_side(tmp_path):
    samples.coco_folder(tmp_path)
    turned = samples.scene(1)[0].transpose(Image.Transpose.ROTATE_270)
    samples.save_sideways(turned, tmp_path / "images/1.png")
    data = coco.prepare(tmp_path, val_fraction=0.5, orientation="stored")
    only = data["val"] | {"files": ["1.png"]}
    dataset = coco.Coco(tmp_path, only, data["classes"], size=32)
    assert np.array_equal(Detector(CLASSES, 32).preprocess([dataset.raw(0)]), dataset[0][0])


def test_detections_of_another_size_and_other_classes_are_aligned_to_the_batch():
    row = {"image": encoded(PHOTO)}
    old, new = Detector(["__background__", "red"], 33), Detector(CLASSES, 71)
    seen, image = (torch.from_numpy(each.preprocess([row])) for each in (old, new))
    target = {"boxes": torch.tensor([[3.3, 2.1, 20.7, 15.2]]), "labels": torch.tensor([1])}
    outputs = detected(target, np.random.default_rng(0).random((1, 1, 28, 28)))
    found = {key: torch.from_numpy(each) for key, each in outputs.items()}
    (aligned,) = Detection().align([found], ([image], [target]), [seen], [0, 2])
    translated = {key: each.numpy() for key, each in aligned.items()}
    assert new.postprocess(translated, [row]) == old.postprocess(outputs, [row])


def test_logits_of_another_size_are_aligned_to_the_labels():
    labels = torch.tensor([[[0, 1], [2, 0]]])
    logits = functional.one_hot(labels).permute(0, 3, 1, 2).float()
    larger = labels.repeat_interleave(2, 1).repeat_interleave(2, 2)
    aligned = Segmentation(3).align({"out": logits}, (None, larger), [], [0, 1, 2])
    assert torch.equal(aligned["out"].argmax(1), larger)
