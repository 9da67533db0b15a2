"""Tiny data sets and model folders, written as a user would keep them."""

import json

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"blue": (20, 30, 220), "red": (220, 30, 20)}
WORDS = {"bad": ["awful", "dull", "poor"], "good": ["fine", "great", "lovely"]}


def noise(seed, size=(24, 16)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def photo(seed, size=(160, 120)):
    """Smooth, as a photo is, so that JPEG keeps it."""
    return noise(seed, (8, 6)).resize(size, Image.Resampling.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def save_sideways(image, path):
    """As a phone does: the pixels lie on their side, and EXIF says how to turn them."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return save(image.transpose(Image.Transpose.ROTATE_90), path, exif=exif)


def class_folders(root, numbers=range(12), classes=tuple(COLOURS)):
    for name in classes:
        for number in numbers:
            plain = Image.new("RGB", (24, 16), COLOURS.get(name, "green"))
            save(Image.blend(plain, noise(number), 0.3), root / name / f"{name}{number}.png")
    return root


def scene(number):
    """A picture of one rectangle, with the name of its colour and its box."""
    name = list(COLOURS)[number % 2]
    x, y, width, height = 4 + number % 7, 4 + number % 5, 24, 16
    image = noise(number, (64, 48) if number % 3 else (40, 64)).point(lambda value: value // 8)
    ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), COLOURS[name])
    return image, name, [x, y, width, height]


def mask_folders(root, count=12, images="images", masks="masks"):
    for number in range(count):
        image, _, (x, y, width, height) = scene(number)
        mask = Image.new("L", image.size)
        mask.paste(1 + number % 2, (x, y, x + width, y + height))
        save(image, root / images / f"{number}.png")
        save(mask, root / masks / f"{number}.png")
    return root


def coco_folder(root, count=12):
    ids = {"red": 3, "blue": 7}
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": ids[name], "name": name} for name in ids],
    }
    for number in range(count):
        image, name, (x, y, width, height) = scene(number)
        file = save(image, root / "images" / f"{number}.png").name
        content["images"].append(
            {"id": number, "file_name": file, "width": image.width, "height": image.height}
        )
        content["annotations"].append(
            {
                "image_id": number,
                "category_id": ids[name],
                "bbox": [x, y, width, height],
                "segmentation": [[x, y, x + width, y, x + width, y + height, x, y + height]],
            }
        )
    (root / "annotations.json").write_text(json.dumps(content))
    return root


def reviews(path, count=40):
    rows = ["text,label"]
    for number in range(count):
        label = list(WORDS)[number % 2]
        rows.append(f"{'very ' * (number % 5)}{WORDS[label][number % 3]} film {number},{label}")
    path.write_text("\n".join(rows) + "\n")
    return path


def tiny_distilbert(folder):
    """A model folder as the Hub has it, with weights for warm start."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "very", "film"]
    words += [word for group in WORDS.values() for word in group]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(folder)
    config = transformers.DistilBertConfig(
        vocab_size=len(words), dim=16, hidden_dim=32, n_heads=2, n_layers=2
    )
    transformers.DistilBertForMaskedLM(config).save_pretrained(folder)
    return folder


def tiny_dinov2(folder):
    import transformers

    config = transformers.Dinov2Config(
        hidden_size=16, num_attention_heads=2, num_hidden_layers=2, image_size=56, patch_size=14
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    return folder
